#pragma once

#include <fmt/core.h>

#include <chrono>

#include "core/log.hpp"
#include "core/scalar.hpp"

namespace sheaf {

/// Logs every few seconds how far some work has come through its `total` bytes.
class Progress {
 public:
  Progress(std::string_view work, Index total, const Log& log) : work_(work), total_(total), log_(log) {}

  void advance(Index bytes) {
    done_ += bytes;
    const Clock::time_point now = Clock::now();
    if (now - reported_ < std::chrono::seconds(5) || done_ == 0) return;
    reported_ = now;
    const double rate = static_cast<double>(done_) / std::chrono::duration<double>(now - start_).count();
    log_(fmt::format("data: {}, {} of {} MB ({}%), {:.0f} MB/s, {:.0f} s left", work_, done_ / 1'000'000,
                     total_ / 1'000'000, 100 * done_ / total_, rate / 1e6,
                     static_cast<double>(total_ - done_) / rate));
  }

 private:
  using Clock = std::chrono::steady_clock;

  std::string_view work_;
  Index total_;
  const Log& log_;
  Index done_ = 0;
  Clock::time_point start_ = Clock::now();
  Clock::time_point reported_ = start_;
};

}  // namespace sheaf
