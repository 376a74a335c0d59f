#include "train/schedule.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace sheaf {

RunSchedule::RunSchedule(const OptimizerKeys& optimizer, const TrainKeys& train,
                         std::optional<Index> epoch_tokens)
    : optimizer_(optimizer), step_limit_(train.steps), token_limit_(train.tokens) {
  if (train.epochs && epoch_tokens) {
    const double all_epochs = static_cast<double>(*train.epochs) * static_cast<double>(*epoch_tokens);
    token_limit_ = std::min(token_limit_.value_or(all_epochs), all_epochs);
  }
}

double RunSchedule::progress() const {
  const double by_steps = step_limit_ ? static_cast<double>(steps_) / static_cast<double>(*step_limit_) : 0;
  const double by_tokens = token_limit_ ? static_cast<double>(tokens_) / *token_limit_ : 0;
  return std::min(1.0, std::max(by_steps, by_tokens));
}

double RunSchedule::learning_rate() const {
  if (steps_ < optimizer_.warmup_steps) {
    return optimizer_.lr * static_cast<double>(steps_ + 1) / static_cast<double>(optimizer_.warmup_steps);
  }
  const double decayed = (progress() - warmed_up_at_) / (1 - warmed_up_at_);
  if (optimizer_.schedule == Schedule::constant || decayed <= 0) return optimizer_.lr;
  const double left =
      optimizer_.schedule == Schedule::linear ? 1 - decayed : (1 + std::cos(std::numbers::pi * decayed)) / 2;
  return optimizer_.min_lr + (optimizer_.lr - optimizer_.min_lr) * left;
}

void RunSchedule::advance(Index tokens) {
  tokens_ += tokens;
  if (++steps_ == optimizer_.warmup_steps) warmed_up_at_ = progress();
}

}  // namespace sheaf
