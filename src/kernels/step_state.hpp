#pragma once

#include <cstdint>

#include "core/device.hpp"

namespace sheaf {

/// What the host tells the device before a step. Graphs read it from device memory.
struct StepScalars {
  float inverse_targets = 0;
  float inverse_tokens = 0;
  float learning_rate = 0;
  std::int32_t rehearsal = 0;  ///< a warm-up: run every kernel, and change nothing
};

/// What a step has found so far, on the device. The host gets a copy a little later.
struct StepTotals {
  double loss = 0;  ///< summed over the targets
  double router_loss = 0;
  double gradient_squares = 0;
  double pass_loss = 0;
  double pass_router_loss = 0;
  std::int64_t updates = 0;  ///< applied in the whole run
  std::int64_t applied = 0;  ///< whether this step's update was
  // For the optimizer's kernel.
  float gradient_scale = 0;
  float step_size = 0;
  float variance_scale = 0;
  float learning_rate = 0;
};

/// Adds a pass's per-row losses to the totals; the first pass of a step starts them.
void add_pass_losses(const Device& device, const float* token_losses, const float* router_losses, Index rows,
                     bool accumulate, StepTotals* totals);

}  // namespace sheaf
