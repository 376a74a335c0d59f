#pragma once

#include <functional>

#include "train/engine.hpp"
#include "train/metrics.hpp"
#include "train/schedule.hpp"

namespace sheaf {

/// Steers the steps from outside. This one lets them run to their end.
class LoopControl {
 public:
  virtual ~LoopControl() = default;

  /// This rank's, for the step that is about to start.
  virtual Votes vote() { return {}; }
  /// Gets all ranks', once their step has ended. False cuts an evaluation short.
  virtual bool hear(const Votes& /*all*/) { return true; }
  /// Asked once `step` has started, unless it is the last. All ranks must give the same answer.
  virtual bool wants_pause(Index /*step*/) const { return false; }
  /// Called with nothing in flight. Returns whether to go on.
  virtual bool pause(const RunState& /*state*/) { return true; }
};

struct LoopHooks {
  std::function<void(const StepMetrics&)> on_step;
  LoopControl* control = nullptr;
  PartListener* listener = nullptr;
};

RunSchedule schedule_of(const Deck& deck, const Corpus& corpus, const RunState& state);

/// Trains from `state` to the deck's first limit. Throws after too many bad steps in a row.
RunState run_steps(Engine& engine, const Corpus& corpus, const LoopHooks& hooks, const Log& log,
                   RunState state = {});

/// The mean loss over all of `corpus`, unless `control` cuts it short.
std::optional<EvalMetrics> evaluate(Engine& engine, const Corpus& corpus, LoopControl& control,
                                    const Log& log = {});
EvalMetrics evaluate(Engine& engine, const Corpus& corpus, const Log& log = {});

}  // namespace sheaf
