#pragma once

#include "core/matrix.hpp"
#include "parallel/mesh.hpp"

// The 1F1B schedule and its interleaved form (Narayanan et al., arXiv:2104.04473, section 2.2).

namespace sheaf {

/// One microbatch's way through one stage.
struct Pass {
  Index stage = 0;
  Index microbatch = 0;
  bool is_backward = false;

  auto operator<=>(const Pass&) const = default;
};

/// One rank's passes, by tick. All ranks count the same ticks, and what a pass gives the next stage is taken
/// there in the next tick. So both ends of a message post it between the same two ticks, and none can
/// deadlock, whatever the number of microbatches.
using Timetable = std::vector<std::vector<Pass>>;

/// For the pipeline's rank `rank`.
Timetable timetable(const ParallelKeys& keys, Index rank, Index microbatches, bool with_backward);

/// The microbatches that a stage has begun and not finished, at most. They are consecutive.
Index microbatches_in_flight(const ParallelKeys& keys, Index stage, Index microbatches);

/// A step's length with equal stages, in the time that a rank works on one microbatch.
double step_length(const ParallelKeys& keys, Index microbatches);

/// This rank's stages. Matrices come from an `Arena`.
class StageRunner {
 public:
  virtual ~StageRunner() = default;

  // The residual stream, or in a backward pass its gradient. No input of a tick may share memory with an
  // output of the tick before.
  virtual Matrix input(const Pass& pass) const = 0;
  virtual Matrix output(const Pass& pass) const = 0;
  virtual void run(const Pass& pass) = 0;
};

/// Enqueues the passes, and the messages between them.
void run_timetable(const Mesh& mesh, const Timetable& ticks, StageRunner& stages);

}  // namespace sheaf
