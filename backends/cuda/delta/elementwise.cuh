#pragma once

#include "cuda/delta/kernels.hpp"
#include "cuda/device/fast_exp.cuh"
#include "cuda/device/warp_mma.cuh"

namespace sheaf::cuda::delta {

/// `Count` bf16 values that move in one load or store.
template <int Count>
struct alignas(Count * 2) Packed {
  std::uint32_t word[Count / 2];

  __device__ __forceinline__ static Packed load(const Bf16* from) {
    return *reinterpret_cast<const Packed*>(from);
  }
  __device__ __forceinline__ void store(Bf16* to) const { *reinterpret_cast<Packed*>(to) = *this; }

  __device__ __forceinline__ static Packed round(const float (&values)[Count]) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < Count; i += 2) packed.word[i / 2] = pack_bf16(values[i], values[i + 1]);
    return packed;
  }

  __device__ __forceinline__ float operator[](int i) const {
    const float2 pair = unpack_bf16(word[i / 2]);
    return i % 2 == 0 ? pair.x : pair.y;
  }
};

__device__ __forceinline__ float fast_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

/// SiLU from half its argument, by way of tanh: one special-function instruction where exp would need two.
struct Silu {
  float value;
  float slope;
  float double_slope;

  Silu() = default;

  __device__ __forceinline__ explicit Silu(float half_x) {
    const float tanh = fast_tanh(half_x);
    value = fmaf(half_x, tanh, half_x);
    const float sigmoid = fmaf(tanh, 0.5F, 0.5F);
    const float rest = fmaf(half_x, -tanh, half_x);
    slope = fmaf(sigmoid, rest, sigmoid);
    double_slope = fmaf(1.0F + tanh, rest, 1.0F + tanh);
  }
};

__device__ __forceinline__ Taps load_taps(const Call& call, int channel) {
  const int width = static_cast<int>(call.shape.conv_width);
  const float* last = call.parameters.conv + channel * width + width - 1;
  Taps taps;
#pragma unroll
  for (int j = 0; j < conv_taps; ++j) taps.half[j] = j < width ? 0.5F * __ldg(last - j) : 0.0F;
  return taps;
}

/// The inputs run from the oldest row to the current one.
__device__ __forceinline__ Silu activate(const Taps& taps, float u3, float u2, float u1, float u0) {
  return Silu(fmaf(taps.half[3], u3, fmaf(taps.half[2], u2, fmaf(taps.half[1], u1, taps.half[0] * u0))));
}

/// The two entries of `values` for the columns of an accumulator's `value[i]` and `value[i + 1]`.
__device__ __forceinline__ float2 column_pair(const float* values, int i) {
  return *reinterpret_cast<const float2*>(values + Accumulator<16>::col(i));
}

/// `warps` warps clear the rows that belong to no document; this one is number `warp`.
__device__ __forceinline__ void clear_unused_rows(const PieceTable& table, const MatrixOf<Bf16>& matrix,
                                                  Index warp, Index warps) {
  for (Index first = warp; first < table.rows; first += warps * warp_size) {
    const Index own = first + lane_index() * warps;
    unsigned unused = __ballot_sync(all_lanes, own < table.rows && table.position[own] < 0);
    for (; unused != 0; unused &= unused - 1) {
      Bf16* row = matrix.row(first + (__ffs(static_cast<int>(unused)) - 1) * warps);
      const int whole = static_cast<int>(matrix.cols) / 8 * 8;
      for (int col = lane_index() * 8; col < whole; col += warp_size * 8) Packed<8>{}.store(row + col);
      if (whole + lane_index() < matrix.cols) row[whole + lane_index()] = Bf16(0.0F);
    }
  }
}

}  // namespace sheaf::cuda::delta
