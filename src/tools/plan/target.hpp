#pragma once

#include "backend/backend.hpp"
#include "deck/deck.hpp"

namespace sheaf {

/// The device that each rank of a planned run has to itself.
class Target {
 public:
  /// `gpu` is one of `gpu_names()`, or a size such as "40GiB" for an H100 with that memory. Empty means this
  /// machine's device. Throws `InputError` if the deck cannot run there.
  Target(const Deck& deck, const std::string& gpu);

  Backend& backend() const { return *backend_; }
  /// 0 if unknown.
  Index memory_bytes() const { return memory_bytes_; }
  /// What a process takes of the device beyond its plan: the context, libraries, kernels and graphs.
  Index runtime_bytes() const;
  /// Model FLOPs a second in a step without messages; rough, and only for ordering layouts.
  double flop_rate() const;

 private:
  std::unique_ptr<Device> device_;
  std::unique_ptr<Backend> backend_;
  Index memory_bytes_ = 0;
  double speed_ = 1;  ///< a GPU's, over an H100's
};

/// Such as "h100, gb300".
std::string gpu_names();

}  // namespace sheaf
