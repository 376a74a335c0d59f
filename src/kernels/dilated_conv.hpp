#pragma once

#include "core/device.hpp"
#include "core/matrix.hpp"
#include "core/pieces.hpp"

namespace sheaf {

/// A causal, depthwise convolution within each piece, which is a whole document.
struct DilatedConv {
  PieceTable table;
  ConstMatrix x;
  const float* taps = nullptr;  ///< [channels, width]; the last is the current row's
  Index width = 0;
  Index dilation = 1;
  bool activates = true;  ///< SiLU follows
  float* scratch = nullptr;

  static constexpr Index strip_rows = 128;

  static Index scratch_floats(Index rows, Index channels, Index width) {
    return (1 + ceil_div(rows, strip_rows)) * channels * width;
  }
};

/// `out`, and `d_out` below, have the type of `x` or are fp32.
void convolve(const Device& device, const DilatedConv& conv, const Matrix& out);
/// It overwrites `d_out` and `dx`. `d_taps` may be null.
void convolve_backward(const Device& device, const DilatedConv& conv, const Matrix& d_out, const Matrix& dx,
                       float* d_taps, bool accumulate);

}  // namespace sheaf
