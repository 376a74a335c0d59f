#pragma once

#include <cstdint>

#include "core/device.hpp"

namespace sheaf {

/// What the hosts have to agree on. Each rank gives 0 or 1, and the step adds them up.
struct Votes {
  double stop = 0;
  double save = 0;
  double writing = 0;  ///< whether it is still writing its files of a checkpoint
};

/// What the host tells the device before a step. Graphs read it from device memory.
struct StepScalars {
  double targets = 0;       ///< in this rank's packs, until the ranks add theirs up
  double mtp_targets = 0;   ///< likewise, and in the same message
  double image_digest = 0;  ///< of the plan that spreads the images over the ranks
  float inverse_tokens = 0;
  float learning_rate = 0;
  std::int32_t warm_up = 0;   ///< a warm-up: run every kernel, and change nothing
  float inverse_targets = 0;  ///< written by `start_step`
  float mtp_scale = 0;        ///< the multi-token loss's weight, until `start_step` divides it by its targets
  Votes votes;
};

/// The turns that a step's rows may take through the buffers of expert parallelism.
struct ExpertRounds {
  Index messages = 1;
  Index slots = 1;  ///< for the rows of each message

  /// If so, the backward pass runs the experts' forward pass again, and no slot stays saved.
  bool recomputes() const { return messages > 1 || slots > 1; }
};

/// How the routing of a step met those buffers. Each is 0 for no.
struct Overflow {
  double lost = 0;     ///< its rounds were too few, so the step must be redone
  double unsent = 0;   ///< those of the messages were
  double crowded = 0;  ///< a single round would have been
};

/// What each rank adds up during a step, and all ranks at its end.
struct StepSums {
  double loss = 0;  ///< over the targets
  double mtp_loss = 0;
  double router_loss = 0;
  double gradient_squares = 0;
  Overflow overflow;
  Votes votes;
  double image_digests = 0;
};

/// A step's state on the device. The host gets a copy a little later.
struct StepTotals {
  StepSums sums;
  double targets = 0;
  double mtp_targets = 0;
  double partial = 0;        ///< of `add_sum`
  std::int64_t updates = 0;  ///< applied in the whole run
  std::int32_t applied = 0;  ///< whether this step's update went ahead
  // For the optimizer's kernel.
  float gradient_scale = 0;
  float step_size = 0;
  float variance_scale = 0;
  float learning_rate = 0;
};

/// Clears the sums, and finds the loss's divisor.
void start_step(const Device& device, StepScalars* scalars, StepTotals* totals);

/// Decides from the step's sums whether the update goes ahead, and finds the factor that clips the gradient's
/// norm to `clip` (Pascanu et al., arXiv:1211.5063). 0 clips nothing.
void clip_and_gate(const Device& device, double clip, const StepScalars* scalars, StepTotals* totals);

enum class Terms : std::uint8_t { values, squares };

/// Adds to `*sum`, one of `totals->sums`. Squares are of a gradient's whole granules.
void add_sum(const Device& device, const float* values, Index count, Terms terms, StepTotals* totals,
             double* sum);

/// Keeps the step's expert loads for the next, if its update was applied.
void keep_loads(const Device& device, const StepTotals* totals, const std::int32_t* loads, Index count,
                std::int32_t* previous);

}  // namespace sheaf
