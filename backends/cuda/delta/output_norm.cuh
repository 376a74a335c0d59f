#pragma once

#include "cuda/delta/strip.cuh"
#include "cuda/device/hopper_barrier.cuh"

// out = O / rms(O) * w * gate(z), for each head of each row.
//
// O is not saved: the backward pass divides `out` by the same gain w * gate(z). A division loses no relative
// precision, so it is enough to nudge the gain off zero, which changes `out` by about 1e-18.

namespace sheaf::cuda::delta {

__device__ __forceinline__ float4 load_norm_weights(const Call& call, int col) {
  const float* from = call.parameters.norm + col;
  return {__ldg(from), __ldg(from + 1), __ldg(from + 2), __ldg(from + 3)};
}

/// SiLU or the sigmoid. Either is a factor times the sigmoid, so they share their instructions.
struct Gate {
  float value;
  float slope;

  Gate() = default;

  __device__ __forceinline__ Gate(float z, bool is_sigmoid) {
    const float tanh = fast_tanh(0.5F * z);
    const float half_factor = is_sigmoid ? 0.5F : 0.5F * z;
    value = fmaf(half_factor, tanh, half_factor);
    slope = fmaf(tanh, 0.5F, 0.5F) * fmaf(half_factor, -tanh, half_factor + (is_sigmoid ? 0.0F : 1.0F));
  }
};

/// A thread's eight channels of one head. `Size / 8` neighbouring lanes have the whole of it.
template <int Size>
class OutputNorm {
 public:
  /// The weights of the first four channels, and of the others.
  __device__ __forceinline__ OutputNorm(const Call& call, float4 low, float4 high)
      : weights_{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w},
        is_sigmoid_(call.shape.sigmoid_gate) {}

  __device__ __forceinline__ static float inverse_rms(const Packed<8>& raw, float eps) {
    float squares = 0.0F;
#pragma unroll
    for (int c = 0; c < 8; ++c) squares = fmaf(raw[c], raw[c], squares);
    return fast_rsqrt(lane_sum<Size / 8>(squares) / Size + eps);
  }

  __device__ __forceinline__ Packed<8> forward(const Packed<8>& raw, float factor, const Packed<8>& z) const {
    Gate gates[8];
#pragma unroll
    for (int c = 0; c < 8; ++c) gates[c] = Gate(z[c], is_sigmoid_);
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
    Gate gates[8];
#pragma unroll
    for (int c = 0; c < 8; ++c) gates[c] = Gate(z[c], is_sigmoid_);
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

  __device__ __forceinline__ float gain(int c, const Gate& gate) const {
    return fmaf(weights_[c], gate.value, nudge);
  }

  float weights_[8];
  bool is_sigmoid_;
};

/// What normalised the strip's rows.
template <int Size>
__device__ __forceinline__ float* saved_factors(const Call& call, const Place& place, Strip<Size> strip) {
  return call.saved.out_factors + call.chunk_head(place.chunk, place.head) * chunk_size + strip.first_row;
}

/// Takes a thread's strips through the norm.
template <int Size>
class NormForward {
  static constexpr int rows = Strip<Size>::rows;

 public:
  static constexpr int slots = rows + 2;  ///< the strip's first: z, then the weights, for want of registers

  __device__ __forceinline__ NormForward(const Call& call, Strip<Size> strip) : call_(call), strip_(strip) {
    for (int half = 0; half < 2; ++half)
      strip.template slot<float4>(rows + half) = load_norm_weights(call, strip.col + 4 * half);
  }

  /// Starts the copies that must be in before `run`.
  __device__ __forceinline__ void fetch(const Place& place) const {
    const Lines z = strip_.of(call_.projected, place.span, call_.z_head(place.head));
#pragma unroll
    for (int r = 0; r < rows; ++r) strip_.fetch(r, z, r);
  }

  /// `read(r)` gives a row of O.
  template <class Read>
  __device__ __forceinline__ void run(const Place& place, Read read) const {
    const Lines out = strip_.of(call_.out, place.span, place.head);
    const OutputNorm<Size> norm(call_, strip_.template slot<float4>(rows),
                                strip_.template slot<float4>(rows + 1));
    Packed<8> raw[rows];
    float factors[rows];
#pragma unroll
    for (int r = 0; r < rows; ++r) raw[r] = read(r);
#pragma unroll
    for (int r = 0; r < rows; ++r) factors[r] = norm.inverse_rms(raw[r], call_.shape.norm_eps);
#pragma unroll
    for (int r = 0; r < rows; ++r) out.store(r, norm.forward(raw[r], factors[r], strip_.slot(r)));
    if (strip_.col == 0)
      *reinterpret_cast<float4*>(saved_factors(call_, place, strip_)) = {factors[0], factors[1], factors[2],
                                                                         factors[3]};
  }

 private:
  const Call& call_;
  Strip<Size> strip_;
};

/// Takes a thread's strips back through the norm.
template <int Size>
class NormBackward {
 public:
  __device__ __forceinline__ NormBackward(const Call& call, Strip<Size> strip)
      : call_(call),
        strip_(strip),
        norm_(call, load_norm_weights(call, strip.col), load_norm_weights(call, strip.col + 4)) {}

  /// Writes dO and dz of `own`, which was `next` in the call before, and calls `keep(r, row of dO)`. A row's
  /// slots are filled again as soon as they are read, by a group of copies of their own.
  template <class Keep>
  __device__ __forceinline__ void advance(const Place& own, const Place& next, Keep keep) {
    const Lines inputs[3] = {strip_.of(call_.out, next.span, next.head),
                             strip_.of(call_.projected, next.span, call_.z_head(next.head)),
                             strip_.of(call_.d_out, next.span, next.head)};
    const Lines d_raw = strip_.of(call_.d_out, own.span, own.head);
    const Lines d_z = strip_.of(call_.d_projected, own.span, call_.z_head(own.head));
    const float own_factor = next_factor_;
    const int own_row = strip_.col / 8 % rows;
    next_factor_ = own_row < inputs[0].count ? saved_factors(call_, next, strip_)[own_row] : 0.0F;
#pragma unroll
    for (int r = 0; r < rows; ++r) {
      wait_copies<rows - 1>();
      Packed<8> in[3];
#pragma unroll
      for (int i = 0; i < 3; ++i) in[i] = strip_.slot(3 * r + i);
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        if (next.exists()) strip_.fetch(3 * r + i, inputs[i], r);
      }
      commit_copies();
      if (!own.exists()) continue;

      const float factor = __shfl_sync(all_lanes, own_factor, r, Strip<Size>::lanes);
      const auto gradients = norm_.backward(in[0], factor, in[1], in[2], d_weights_);
      keep(r, gradients.raw);
      d_raw.store(r, gradients.raw);
      d_z.store(r, gradients.z);
    }
  }

  /// A chunk's threads all call this last. Number c gets their share of the gradient of weight c.
  __device__ __forceinline__ float sum_weight_gradients() const {
    constexpr int lanes = Strip<Size>::lanes;
#pragma unroll
    for (int c = 0; c < 8; ++c) strip_.template slot<float>(c) = d_weights_[c];
    sync_named(1, Strip<Size>::count);
    float sum = 0.0F;
    if (strip_.number >= Size) return sum;
    for (int other = strip_.number / 8; other < Strip<Size>::count; other += lanes)
      sum += strip_.template slot_of<float>(other, strip_.number % 8);
    return sum;
  }

 private:
  static constexpr int rows = Strip<Size>::rows;
  static_assert(3 * rows <= Strip<Size>::slot_count);

  const Call& call_;
  Strip<Size> strip_;
  OutputNorm<Size> norm_;
  float d_weights_[8]{};
  float next_factor_ = 0.0F;  ///< each of a row's lanes has that of another row of the strip
};

}  // namespace sheaf::cuda::delta
