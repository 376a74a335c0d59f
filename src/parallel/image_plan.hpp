#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/scalar.hpp"

namespace sheaf {

/// An image to encode.
struct ImageJob {
  Index cost = 0;       ///< its patches
  Index preferred = 0;  ///< the worker that holds most of its rows
};

/// Which worker encodes each image of a step.
struct ImagePlan {
  std::vector<Index> workers;  ///< of each job
  std::vector<Index> order;    ///< the jobs as they were assigned: by falling cost, then by number
  std::vector<Index> loads;    ///< of each worker: the sum of its costs
  std::uint64_t digest = 0;    ///< of the jobs and their workers, for the ranks to compare
};

/// MDP's planner. Each job goes to the least loaded worker, or to its preferred one if that is behind by at
/// most `slack_permille` thousandths of the job's cost. So no load exceeds the mean by more than the largest
/// cost and its slack. It uses integers alone, so every rank finds the same plan.
ImagePlan plan_images(std::span<const ImageJob> jobs, Index workers, Index slack_permille);

}  // namespace sheaf
