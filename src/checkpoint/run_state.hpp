#pragma once

#include "pack/pack_stream.hpp"

namespace sheaf {

/// Of the next pack to train on.
struct DataPosition {
  Index epoch = 0;
  PackPosition packs;
};

struct ScheduleState {
  Index steps = 0;
  Index tokens = 0;
  // The part of these that the warm-up took.
  Index warmup_steps = 0;
  Index warmup_tokens = 0;
};

/// Where a run stands between two steps. It is the same on all ranks and for any layout.
struct RunState {
  ScheduleState schedule;
  DataPosition data;
  Index updates = 0;    ///< that the optimizer has applied
  Index bad_steps = 0;  ///< in a row
  bool finished = false;
  std::vector<Index> skipped;  ///< the documents that have failed when they were read, in order

  Index step() const { return schedule.steps; }
};

}  // namespace sheaf
