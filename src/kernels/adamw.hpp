#pragma once

#include "kernels/step_state.hpp"
#include "kernels/weights.hpp"

namespace sheaf {

struct AdamwSettings {
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double clip = 0;  ///< 0 for none
};

/// Consecutive parameters that are treated alike. `weights` is one row, a multiple of `adamw_granule` long.
struct AdamwGroup {
  MasterWeights weights;
  const float* gradient = nullptr;
  float* mean = nullptr;
  float* variance = nullptr;
  float weight_decay = 0;
  float rate_scale = 1;  ///< times the step's learning rate
};

inline constexpr Index adamw_granule = 128;

/// Decides from the step's sums whether the update goes ahead, and with which factors.
void prepare_update(const Device& device, const AdamwSettings& settings, const StepScalars* scalars,
                    StepTotals* totals);

/// PyTorch's AdamW on clipped gradients, 28 bytes moved a parameter. It touches nothing unless
/// `totals->applied`.
void adamw(const Device& device, const AdamwSettings& settings, const StepTotals* totals,
           const AdamwGroup& group);

}  // namespace sheaf
