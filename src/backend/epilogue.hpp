#pragma once

#include "backend/gemm.hpp"
#include "core/used_rows.hpp"

namespace sheaf {

/// An activation that a GEMM may apply to its rounded result, or take that back through as a gradient.
struct Activation {
  enum class Kind : std::uint8_t { none, swiglu /* of [gate | up] */, tanh_gelu };

  Kind kind = Kind::none;
  /// The activations; or the gradient of `inputs`, and then the GEMM need not write its own result.
  Matrix result;
  Matrix inputs;  ///< in the backward pass alone
};

/// Work on a GEMM's sums that saves passes through memory. Every part is optional.
struct Epilogue {
  // Added before the one rounding.
  Gemm thin;  ///< the product of its two operands, which lie as the GEMM's own do
  const float* bias = nullptr;
  UsedRows used;  ///< with a bias: the other rows become zeros

  Activation activation;
};

}  // namespace sheaf
