#pragma once

#include <functional>

#include "train/engine.hpp"
#include "train/metrics.hpp"

namespace sheaf {

struct LoopHooks {
  std::function<void(const StepMetrics&)> on_step;
  /// Called with nothing in flight after every `train.eval_every` steps, but for the last. Optional.
  std::function<void(Index step)> on_pause;
  PartListener* listener = nullptr;
};

/// Trains to the deck's first limit, and returns the number of steps. Throws after too many bad steps in a
/// row.
Index run_steps(Engine& engine, const Corpus& corpus, const LoopHooks& hooks, const Log& log);

/// The mean loss over all of `corpus`.
EvalMetrics evaluate(Engine& engine, const Corpus& corpus);

}  // namespace sheaf
