#pragma once

#include <optional>

#include "checkpoint/run_state.hpp"
#include "deck/deck.hpp"

namespace sheaf {

/// How far a run has come, and its learning rate.
///
/// The run's progress is that toward the nearest of its limits. Epochs count by their tokens, so nothing
/// has to be packed ahead to learn the number of steps.
class RunSchedule {
 public:
  /// `tokens_in_epochs` are those of all `train.epochs` together, and needed only with that limit.
  RunSchedule(const OptimizerKeys& optimizer, const TrainKeys& train, std::optional<double> tokens_in_epochs,
              const ScheduleState& start = {});

  /// From 0 to 1.
  double progress() const { return progress_at(state_.steps, state_.tokens); }
  bool is_finished() const { return progress() >= 1; }
  /// For the next step. Warm-up reaches the full rate in its last step; the decay starts after it.
  double learning_rate() const;

  void advance(Index tokens);
  Index steps() const { return state_.steps; }
  const ScheduleState& state() const { return state_; }

 private:
  double progress_at(Index steps, Index tokens) const;

  OptimizerKeys optimizer_;
  std::optional<Index> step_limit_;
  std::optional<double> token_limit_;
  ScheduleState state_;
};

}  // namespace sheaf
