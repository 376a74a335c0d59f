#pragma once

#include <array>
#include <deque>
#include <sheaf/run.hpp>
#include <string>

#include "core/log.hpp"
#include "core/part.hpp"
#include "core/scalar.hpp"

namespace sheaf {

/// What the library's callers get, and what only the log and `sheaf bench` need.
struct StepMetrics : StepReport {
  std::array<double, part_count> part_flops{};  ///< `flops` by `Part`
  bool redone = false;                          ///< because an expert all-to-all overflowed
  bool in_rounds = false;                       ///< whether the rows reached their experts in several rounds
  bool left_out = false;                        ///< by `train.skip_steps`
  double progress = 0;                          ///< of the run, after this step

  double milliseconds() const { return seconds * 1e3; }
  double tokens_per_second() const { return static_cast<double>(tokens) / seconds; }
  double teraflops() const { return flops / seconds * 1e-12; }
  /// The largest of `expert_loads`, or 0.
  double expert_load() const;
};

using EvalMetrics = EvalResult;

// One line of JSON, without the newline. Numbers read back exactly, and those that are not finite are null.
std::string to_json(const StepMetrics& metrics);
/// `digest` stands for the held-out data, so that only losses on the same are compared.
std::string to_json(const EvalMetrics& metrics, std::optional<std::uint64_t> digest = {});

/// Logs the step at which the loss leaps above that of the steps before.
class SpikeLines {
 public:
  explicit SpikeLines(Log log) : log_(std::move(log)) {}

  void add(const StepMetrics& metrics);

 private:
  Log log_;
  std::deque<double> losses_;
  double reported_ = 0;  ///< the rise that was logged last, while its spike lasts
};

/// Logs a whole line every few seconds, and more rarely as a run goes on, so that a batch log stays short.
class ProgressLines {
 public:
  ProgressLines(Log log, double progress) : log_(std::move(log)), logged_progress_(progress) {}

  void add(const StepMetrics& metrics);

 private:
  /// Sums over the steps since the last line.
  struct Window {
    double seconds = 0;
    double loss = 0;
    double targets = 0;
    double tokens = 0;
    double flops = 0;
  };

  Log log_;
  Window window_;
  Index steps_ = 0;
  Index redone_ = 0;
  Index in_rounds_ = 0;
  double elapsed_ = 0;
  double logged_progress_;
};

}  // namespace sheaf
