#pragma once

#include "core/device.hpp"
#include "core/matrix.hpp"
#include "core/pieces.hpp"

namespace sheaf {

/// SiLU of a causal, depthwise convolution within each piece, which is a whole document.
struct DilatedConv {
  PieceTable table;
  ConstMatrix x;
  const float* taps = nullptr;  ///< [channels, width]; the last is the current row's
  Index width = 0;
  Index dilation = 1;

  /// The floats of scratch that the backward pass needs.
  Index partials() const { return ceil_div(x.rows, strip_rows) * x.cols * width; }
  static constexpr Index strip_rows = 128;
};

void convolve(const Device& device, const DilatedConv& conv, const Matrix& out);
/// It overwrites `d_out` and `dx`, and adds to `d_taps` unless that is null.
void convolve_backward(const Device& device, const DilatedConv& conv, const Matrix& d_out, const Matrix& dx,
                       float* d_taps, float* partials);

}  // namespace sheaf
