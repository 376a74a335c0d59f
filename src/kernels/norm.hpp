#pragma once

#include "core/device.hpp"
#include "core/matrix.hpp"

namespace sheaf {

/// out = x / rms(x) × (offset + weight) over each run of `size` columns, then RoPE if `angles` is given.
struct NormArgs {
  Matrix x;
  Index size = 0;
  const float* weight = nullptr;
  float offset = 0;
  float eps = 0;
  Matrix angles;
};

void rms_norm(const Device& device, const NormArgs& args, const Matrix& out);

struct NormGrads {
  Matrix out;
  Matrix x;
  bool add_to_x = false;  ///< it already holds the residual stream's gradient
  float* weight = nullptr;
  bool accumulate = false;
  float* partials = nullptr;  ///< scratch for `norm_partials` values
};

Index norm_partials(const Device& device, Index size);

void rms_norm_backward(const Device& device, const NormArgs& args, const NormGrads& grads);

}  // namespace sheaf
