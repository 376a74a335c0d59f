#pragma once

#include "kernels/moments.hpp"
#include "kernels/step_state.hpp"
#include "kernels/weights.hpp"

// The elementwise parts of Muon. Those that take `totals` touch nothing unless `totals->applied`.

namespace sheaf {

/// Moves a stretch of `momentum` toward the clipped gradient, and overwrites that with Nesterov's direction.
void nesterov_direction(const Device& device, const StepTotals* totals, float beta, float* gradient,
                        const Matrix& momentum, const ShardStretch& stretch);

/// out = x / max(√squares, eps), for an fp32 `x`.
void divide_by_norm(const Device& device, const ConstMatrix& x, const double* squares, float eps,
                    const Matrix& out);

struct Quadratic {
  float constant;
  float linear;
  float square;
};

/// out = the polynomial of the matrix `x`, whose square is given in fp32.
void matrix_polynomial(const Device& device, const Quadratic& factors, const ConstMatrix& x,
                       const ConstMatrix& square, const Matrix& out);

/// w ← w − rate × (direction + weight_decay × w), at `rate_scale` times the step's learning rate. `weights`
/// is one row.
void descend(const Device& device, const StepTotals* totals, float rate_scale, float weight_decay,
             const float* direction, const MasterWeights& weights);

}  // namespace sheaf
