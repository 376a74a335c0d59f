#pragma once

#include "tools/plan/rank_plan.hpp"

namespace sheaf {

/// A way to run a deck on a job's ranks.
struct FittingLayout {
  ParallelKeys keys;
  std::string overrides;  ///< that make the deck take it
  Index data = 1;
  bool recompute = false;
  Index packs_per_pass = 1;
  Index memory_bytes = 0;  ///< of the fullest rank, with NCCL's
  Index sent_bytes = 0;    ///< by the stage that sends most in a full step, without images
  double idle = 0;         ///< the share of a step that goes to empty packs and to filling the pipeline
  double seconds = 0;      ///< a rough estimate of a full step
};

/// Up to `most`, the fastest first, for ranks that each compute so many FLOPs a second. For each choice of
/// context, pipeline and tensor it tries the fewest expert ranks that fit, and the most that a node holds.
std::vector<FittingLayout> fitting_layouts(const PlannedJob& job, double flop_rate, Index most);

/// With any layout. Beyond one node it counts in whole nodes, and beyond 16 of those in steps of up to an
/// eighth. Nothing if 4,096 are too few.
std::optional<Index> fewest_fitting_ranks(PlannedJob job);

}  // namespace sheaf
