#pragma once

#include <cstdint>

#include "core/device.hpp"
#include "core/matrix.hpp"

// The row-wise parts of a transformer with biases: the biases, LayerNorm and GELU. The gradients of their
// parameters are added to what they hold. `partials` is scratch, at most as large as the matrix in fp32.

namespace sheaf {

/// A rounded matrix, and optionally what the rounding took away. A product of both has 16 bits of input.
struct Rounded {
  Matrix value;
  Matrix rest;
};

void round_in_two(const Device& device, const Matrix& exact, const Rounded& out);

/// out = the fp32 `sums` + bias + the optional `addend` in the first `used` rows, and zero in the others.
void add_bias(const Device& device, const Matrix& sums, const float* bias, const Matrix& addend, Index used,
              const Matrix& out);
void bias_gradient(const Device& device, const Matrix& d_out, float* partials, float* d_bias);

enum class Gelu : std::uint8_t { tanh, erf };

/// As `add_bias` into `x`, and out = GELU of the values before their rounding.
void add_bias_gelu(const Device& device, Gelu kind, const Matrix& sums, const float* bias, Index used,
                   const Matrix& x, const Rounded& out);
/// `grad` holds the output's gradient before, and the input's after.
void gelu_backward(const Device& device, Gelu kind, const Matrix& x, const Matrix& grad);

struct RowStatistics {
  float mean;
  float scale;  ///< 1 / deviation
};

struct LayerNormArgs {
  Matrix x;  ///< fp32, whatever the type of the output and the gradients
  const float* weight = nullptr;
  const float* bias = nullptr;
  float eps = 0;
  RowStatistics* statistics = nullptr;  ///< [rows]; written by the forward pass
};

struct LayerNormGrads {
  Matrix out;
  Matrix x;
  bool add_to_x = false;
  float* weight = nullptr;
  float* bias = nullptr;
  float* partials = nullptr;
};

void layer_norm(const Device& device, const LayerNormArgs& args, const Matrix& out);
void layer_norm_backward(const Device& device, const LayerNormArgs& args, const LayerNormGrads& grads);

}  // namespace sheaf
