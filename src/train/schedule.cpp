#include "train/schedule.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace sheaf {

RunSchedule::RunSchedule(const OptimizerKeys& optimizer, const TrainKeys& train,
                         std::optional<double> tokens_in_epochs, const ScheduleState& start)
    : optimizer_(optimizer), step_limit_(train.steps), token_limit_(train.tokens), state_(start) {
  if (const Index steps = std::min(optimizer.warmup_steps, start.steps); steps != start.warmup_steps) {
    // The deck has changed, and only the mean of the past steps' tokens is known.
    state_.warmup_steps = steps;
    state_.warmup_tokens = steps > 0 ? start.tokens / start.steps * steps : 0;
  }
  if (train.epochs && tokens_in_epochs)
    token_limit_ = std::min(token_limit_.value_or(*tokens_in_epochs), *tokens_in_epochs);
}

double RunSchedule::progress_at(Index steps, Index tokens) const {
  const double by_steps = step_limit_ ? static_cast<double>(steps) / static_cast<double>(*step_limit_) : 0;
  const double by_tokens = token_limit_ ? static_cast<double>(tokens) / *token_limit_ : 0;
  return std::min(1.0, std::max(by_steps, by_tokens));
}

double RunSchedule::learning_rate() const {
  if (state_.steps < optimizer_.warmup_steps) {
    return optimizer_.lr * static_cast<double>(state_.steps + 1) /
           static_cast<double>(optimizer_.warmup_steps);
  }
  const double warmed_up_at = progress_at(state_.warmup_steps, state_.warmup_tokens);
  const double decayed = (progress() - warmed_up_at) / (1 - warmed_up_at);
  if (optimizer_.schedule == Schedule::constant || decayed <= 0) return optimizer_.lr;
  const double left =
      optimizer_.schedule == Schedule::linear ? 1 - decayed : (1 + std::cos(std::numbers::pi * decayed)) / 2;
  return optimizer_.min_lr + (optimizer_.lr - optimizer_.min_lr) * left;
}

void RunSchedule::advance(Index tokens) {
  state_.tokens += tokens;
  if (++state_.steps > optimizer_.warmup_steps) return;
  state_.warmup_steps = state_.steps;
  state_.warmup_tokens = state_.tokens;
}

}  // namespace sheaf
