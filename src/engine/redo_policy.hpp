#pragma once

#include <algorithm>

#include "kernels/step_state.hpp"

namespace sheaf {

/// Chooses the rounds in which a step's rows reach their experts. No result depends on the choice, so
/// checkpoints need not hold it. It reads only sums over all ranks, so they all choose alike.
class RedoPolicy {
 public:
  static constexpr Index steps_per_redo = 100;

  const ExpertRounds& rounds() const { return rounds_; }

  /// After an attempt that lost rows.
  void widen(const Overflow& overflow) {
    rounds_.slots *= 2;
    if (overflow.unsent != 0) rounds_.messages *= 2;
  }

  /// After a step's last attempt. The extra rounds stay while the routing needs them, and until the run can
  /// afford another redo.
  void finish(const Overflow& overflow, bool redone, bool trains) {
    if (redone) affordable_from_ = std::max(affordable_from_ + steps_per_redo, steps_);
    if (trains) ++steps_;
    if (overflow.crowded == 0 && steps_ >= affordable_from_) rounds_ = {};
  }

 private:
  ExpertRounds rounds_;
  Index steps_ = 0;
  Index affordable_from_ = 0;
};

}  // namespace sheaf
