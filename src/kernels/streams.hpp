#pragma once

#include <cstdint>

#include "core/device.hpp"
#include "core/matrix.hpp"

// Rows that hold several streams of one width, side by side. `weights` are fp32 [rows, streams], and all 1
// if they are absent.

namespace sheaf {

/// out[s] = addend[s] + weights[s] × x, where `x` is one stream or has them all. `addend` is optional.
void spread_to_streams(const Device& device, const ConstMatrix& weights, const ConstMatrix& x,
                       const ConstMatrix& addend, const Matrix& out);
/// out = Σ weights[s] × streams[s].
void sum_streams(const Device& device, const ConstMatrix& weights, const ConstMatrix& streams,
                 const Matrix& out);
/// The fp32 out[s] = ⟨streams[s], x⟩, where `x` is one stream or has them all.
void dot_streams(const Device& device, const ConstMatrix& streams, const ConstMatrix& x, const Matrix& out);

/// out = the mean of sigmoid(gates[s]) ⊙ streams[s].
void mix_streams(const Device& device, const ConstMatrix& streams, const ConstMatrix& gates,
                 const Matrix& out);
void mix_streams_backward(const Device& device, const ConstMatrix& streams, const ConstMatrix& gates,
                          const ConstMatrix& d_out, const Matrix& d_streams, const Matrix& d_gates);

/// A function of scale × x, for the few fp32 values in a row that become gates.
struct Squash {
  enum class Kind : std::uint8_t {
    silu,
    twice_sigmoid,
    sigmoid_of_root,  ///< the root keeps the sign
  };

  Kind kind;
  float scale;
};

// The other matrices have any type.
void squash(const Device& device, Squash function, const ConstMatrix& x, const Matrix& out);
void squash_backward(const Device& device, Squash function, const ConstMatrix& x, const ConstMatrix& d_out,
                     const Matrix& dx);

}  // namespace sheaf
