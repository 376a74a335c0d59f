#pragma once

#include <cstdint>

#include "core/device.hpp"
#include "core/matrix.hpp"
#include "core/used_rows.hpp"

// Biases, scaling, LayerNorm and GELU. A parameter's gradient may be null, and is then not computed.

namespace sheaf {

/// A rounded matrix, and optionally its rounding error. GEMMs on both have 16 bits of input.
struct Rounded {
  Matrix value;
  Matrix rest;
};

void round_in_two(const Device& device, const ConstMatrix& exact, const Rounded& out);

// In these two, `x` is fp32 or of the type of `out`, `addend` is optional, and either may be `out`.

/// out = x + bias + addend in the used rows, and zero in the others.
void add_bias(const Device& device, const ConstMatrix& x, const float* bias, const ConstMatrix& addend,
              const UsedRows& used, const Matrix& out);
/// out = addend + scale × x.
void add_scaled(const Device& device, float scale, const ConstMatrix& x, const ConstMatrix& addend,
                const Matrix& out);

/// The floats of scratch that `bias_gradient` and `layer_norm_backward` need as `partials`.
Index bias_partials(Index rows, Index cols);
/// The sum of the rows of `d_out`.
void bias_gradient(const Device& device, const ConstMatrix& d_out, float* partials, float* d_bias,
                   bool accumulate = true);

enum class Gelu : std::uint8_t { tanh, erf };

/// As `add_bias` from the fp32 `sums` into `x`, and out = GELU of the values before their rounding.
void add_bias_gelu(const Device& device, Gelu kind, const ConstMatrix& sums, const float* bias, Index used,
                   const Matrix& x, const Rounded& out);
/// `grad` holds the output's gradient before, and the input's after.
void gelu_backward(const Device& device, Gelu kind, const ConstMatrix& x, const Matrix& grad);

struct RowStatistics {
  float mean;
  float scale;  ///< 1 / standard deviation
};

/// Ba, Kiros and Hinton, "Layer Normalization", arXiv:1607.06450.
struct LayerNormArgs {
  ConstMatrix x;  ///< fp32, whatever the type of the output and the gradients
  const float* weight = nullptr;
  const float* bias = nullptr;
  float eps = 0;
  RowStatistics* statistics = nullptr;  ///< [rows]; written by the forward pass
};

/// The parameters' gradients are added to.
struct LayerNormGrads {
  ConstMatrix out;
  Matrix x;
  bool add_to_x = false;
  float* weight = nullptr;
  float* bias = nullptr;
  float* partials = nullptr;
};

void layer_norm(const Device& device, const LayerNormArgs& args, const Matrix& out);
void layer_norm_backward(const Device& device, const LayerNormArgs& args, const LayerNormGrads& grads);

}  // namespace sheaf
