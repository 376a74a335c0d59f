#pragma once

#include <optional>

#include "deck/deck.hpp"

namespace sheaf {

/// How far a run has come, and its learning rate.
///
/// The run's progress is that toward the nearest of its limits. Epochs count by their tokens, so nothing
/// has to be packed ahead to learn the number of steps.
class RunSchedule {
 public:
  /// `epoch_tokens` is needed only if the deck limits the epochs.
  RunSchedule(const OptimizerKeys& optimizer, const TrainKeys& train, std::optional<Index> epoch_tokens);

  /// From 0 to 1.
  double progress() const;
  bool is_finished() const { return progress() >= 1; }
  /// For the next step. Warm-up reaches the full rate in its last step; the decay starts after it.
  double learning_rate() const;

  void advance(Index tokens);
  Index steps() const { return steps_; }

 private:
  OptimizerKeys optimizer_;
  std::optional<Index> step_limit_;
  std::optional<double> token_limit_;
  Index steps_ = 0;
  Index tokens_ = 0;
  double warmed_up_at_ = 0;
};

}  // namespace sheaf
