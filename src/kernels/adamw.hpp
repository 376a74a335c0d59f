#pragma once

#include "kernels/moments.hpp"
#include "kernels/step_state.hpp"
#include "kernels/weights.hpp"

namespace sheaf {

struct AdamwSettings {
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
};

/// Consecutive parameters that are treated alike. Each matrix is one row, a multiple of `shard_granule` long.
struct AdamwGroup {
  MasterWeights weights;
  const float* gradient = nullptr;
  Matrix mean;
  Matrix variance;
  ShardStretch stretch;  ///< of whole granules, unless the moments are in bf16
  float weight_decay = 0;
  float rate_scale = 1;  ///< times the step's learning rate
};

/// Finds the step's bias corrections, after `clip_and_gate`.
void prepare_adamw(const Device& device, const AdamwSettings& settings, StepTotals* totals);

/// AdamW (Loshchilov and Hutter, arXiv:1711.05101) as PyTorch has it, on clipped gradients, with 28 bytes
/// moved a parameter, or 20 with moments in bf16. It touches nothing unless `totals->applied`.
void adamw(const Device& device, const AdamwSettings& settings, const StepTotals* totals,
           const AdamwGroup& group);

}  // namespace sheaf
