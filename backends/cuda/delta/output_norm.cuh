#pragma once

#include "cuda/delta/elementwise.cuh"

// out = O / rms(O) * w * silu(z), for each head of each row.
//
// O is not saved: the backward pass divides `out` by the same gain w * silu(z). A division loses no relative
// precision, so it is enough to nudge the gain off zero, which changes `out` by about 1e-18.

namespace sheaf::cuda::delta {

/// A thread's eight channels of one head. `Size / 8` neighbouring lanes have the whole of it.
template <int Size>
class OutputNorm {
 public:
  __device__ __forceinline__ OutputNorm(const Pass& pass, int col) {
#pragma unroll
    for (int c = 0; c < 8; ++c) weights_[c] = __ldg(pass.parameters.norm + col + c);
  }

  __device__ __forceinline__ static float inverse_rms(const Packed<8>& raw, float eps) {
    float squares = 0.0F;
#pragma unroll
    for (int c = 0; c < 8; ++c) squares = fmaf(raw[c], raw[c], squares);
    return fast_rsqrt(lane_sum<Size / 8>(squares) / Size + eps);
  }

  __device__ __forceinline__ Packed<8> forward(const Packed<8>& raw, float factor, const Packed<8>& z) const {
    Silu gates[8];
#pragma unroll
    for (int c = 0; c < 8; ++c) gates[c] = Silu(0.5F * z[c]);
    float out[8];
#pragma unroll
    for (int c = 0; c < 8; ++c) out[c] = raw[c] * factor * gain(c, gates[c]);
    return Packed<8>::round(out);
  }

  struct Gradients {
    Packed<8> raw;
    Packed<8> z;
  };

  __device__ __forceinline__ Gradients backward(const Packed<8>& out, float factor, const Packed<8>& z,
                                                const Packed<8>& d_out, float (&d_weights)[8]) const {
    float overlap = 0.0F;
#pragma unroll
    for (int c = 0; c < 8; ++c) overlap = fmaf(d_out[c], out[c], overlap);
    overlap = lane_sum<Size / 8>(overlap) / Size;
    Silu gates[8];
#pragma unroll
    for (int c = 0; c < 8; ++c) gates[c] = Silu(0.5F * z[c]);
    float normed[8];
#pragma unroll
    for (int c = 0; c < 8; ++c) normed[c] = out[c] * fast_reciprocal(gain(c, gates[c]));
    float d_raw[8];
    float d_z[8];
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      const float d_gain = d_out[c] * normed[c];
      d_weights[c] = fmaf(d_gain, gates[c].value, d_weights[c]);
      d_z[c] = d_gain * (weights_[c] * gates[c].slope);
      d_raw[c] = factor * (d_out[c] * gain(c, gates[c]) - normed[c] * overlap);
    }
    return {Packed<8>::round(d_raw), Packed<8>::round(d_z)};
  }

 private:
  /// Its mantissa is a prime of 24 bits, so a product cancels it only if one factor has those very bits.
  static constexpr float nudge = 0x1.fffffap-61F;

  __device__ __forceinline__ float gain(int c, const Silu& gate) const {
    return fmaf(weights_[c], gate.value, nudge);
  }

  float weights_[8];
};

}  // namespace sheaf::cuda::delta
