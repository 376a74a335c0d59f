#include <cuda_fp16.h>

#include "cuda/gemm/dense.cuh"
#include "cuda/head/kernels.hpp"

namespace sheaf::cuda::head {
namespace {

using gemm::Factors;
using gemm::Outbox;
using gemm::Place;
using gemm::Sums;
using gemm::tile_cols;

/// What both epilogues know of the chunk. A lane has two rows: `half` is 0 or 1.
struct Rows {
  const std::int32_t* targets;
  MatrixOf<float> parts;
  int vocabulary;
  const fp8::Scale* scales[2];

  explicit Rows(const Chunk& chunk)
      : targets(chunk.targets),
        parts(chunk.parts.as<float>()),
        vocabulary(static_cast<int>(chunk.weight.rows)),
        scales{chunk.x_codes.scale, chunk.weight_codes.scale} {}

  /// The logit that a sum of 1 stands for.
  template <Factors factors>
  __device__ __forceinline__ float unit() const {
    return factors == Factors::bf16 ? 1 : scales[0]->value * scales[1]->value;
  }

  /// Rows past the end stand in for the last one, and write nothing.
  __device__ __forceinline__ int index(Place place, int half) const {
    return min(place.row + Sums::row(2 * half), static_cast<int>(parts.cols) - 1);
  }

  __device__ __forceinline__ bool left_out(int col, int target) const {
    return col == target || col >= vocabulary;
  }

  __device__ __forceinline__ void write(Place place, int half, float value) const {
    const int row = place.row + Sums::row(2 * half);
    if (lane_index() % 4 == 0 && row < parts.cols) parts(place.col / tile_cols, row) = value;
    __syncwarp();
  }
};

template <Factors factors>
struct Exponentiate {
  static constexpr int pieces = 2 * tile_cols / gemm::panel;

  struct Held {
    /// First logit − reference in fp16, which is finer than a logit in bf16; then the powers in bf16.
    gemm::Rounded values;
    int target[2];
    float reference[2];
    float sum[2];
    float unit;
  };

  CUtensorMap powers;
  Rows rows;
  const float* references;
  bool keep_powers;
  float* target_logits;  ///< optional: see `note_targets`

  __device__ __forceinline__ void prepare(Held& held, Place place, Outbox) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      held.target[half] = rows.targets[rows.index(place, half)];
      held.reference[half] = references[rows.index(place, half)];
    }
    held.unit = rows.unit<factors>();
  }

  __device__ __forceinline__ static std::uint32_t& word_at(Held& held, int i) {
    return held.values.block[i / 8].word[i / 2 % 4];
  }

  __device__ __forceinline__ void hold(Held& held, const Sums& sums, Place, Outbox) const {
#pragma unroll
    for (int i = 0; i < Sums::size; i += 2) {
      const auto shifted = [&](float sum) {
        return (factors == Factors::bf16 ? sum : sum * held.unit) - held.reference[i / 2 % 2];
      };
      asm("cvt.rn.f16x2.f32 %0, %1, %2;"
          : "=r"(word_at(held, i))
          : "f"(shifted(sums.value[i + 1])), "f"(shifted(sums.value[i])));
    }
    held.sum[0] = held.sum[1] = 0;
  }

  /// In fp8 the target's logit must come from this product too. The errors that all logits of a row share
  /// then cancel; with the exact logit they would bias the loss.
  __device__ __forceinline__ void note_targets(Held& held, Place place) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int col = held.target[half] - place.col;
      std::uint32_t pair = 0;
#pragma unroll
      for (int i = 2 * half; i < Sums::size; i += 4) pair = i / 4 == col >> 3 ? word_at(held, i) : pair;
      const float2 shifted = __half22float2(reinterpret_cast<const __half2&>(pair));
      const int row = place.row + Sums::row(2 * half);
      if (col >= 0 && col < tile_cols && col / 2 % 4 == lane_index() % 4 && row < rows.parts.cols) {
        target_logits[row] = held.reference[half] + (col % 2 == 0 ? shifted.x : shifted.y);
      }
    }
    __syncwarp();
  }

  /// Few tiles hold a target or the vocabulary's end.
  __device__ __forceinline__ void leave_out(Held& held, Place place) const {
    const auto inside = [&](int col) { return col >= place.col && col < place.col + tile_cols; };
    if (!__any_sync(all_lanes, inside(held.target[0]) || inside(held.target[1]) || inside(rows.vocabulary))) {
      return;
    }
    if (factors != Factors::bf16 && target_logits != nullptr) note_targets(held, place);
    constexpr std::uint32_t minus_infinity = 0xfc00;
#pragma unroll
    for (int i = 0; i < Sums::size; ++i) {
      if (rows.left_out(place.col + Sums::col(i), held.target[i / 2 % 2])) {
        word_at(held, i) = __byte_perm(word_at(held, i), minus_infinity, i % 2 == 0 ? 0x3254 : 0x5410);
      }
    }
  }

  __device__ __forceinline__ void finish(int piece, Held& held, Place place, Outbox outbox) const {
    constexpr int count = Sums::size / pieces;
    if (piece == 0) leave_out(held, place);
#pragma unroll
    for (int i = piece * count; i < (piece + 1) * count; i += 2) {
      const float2 shifted = __half22float2(reinterpret_cast<const __half2&>(word_at(held, i)));
      const float low = gemm::quick_exp(shifted.x);
      const float high = gemm::quick_exp(shifted.y);
      held.sum[i / 2 % 2] += low + high;
      word_at(held, i) = pack_bf16(low, high);
    }
    if (keep_powers && piece % 2 == 1) gemm::store_panel(piece / 2, held.values, powers, place, outbox);
    if (piece + 1 < pieces) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) rows.write(place, half, lane_sum<4>(held.sum[half]));
  }
};

/// Exact, so that the largest power of the next product is 1.
template <Factors factors>
struct Maximise {
  static constexpr int pieces = 1;
  struct Held {};

  Rows rows;

  __device__ __forceinline__ void prepare(Held&, Place, Outbox) const {}

  __device__ __forceinline__ void hold(Held&, const Sums& sums, Place place, Outbox) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int target = rows.targets[rows.index(place, half)];
      float largest = -INFINITY;
#pragma unroll
      for (int i = 0; i < Sums::size; ++i) {
        if (i / 2 % 2 == half && !rows.left_out(place.col + Sums::col(i), target)) {
          largest = fmaxf(largest, sums.value[i]);
        }
      }
      largest = fmaxf(largest, __shfl_xor_sync(all_lanes, largest, 1));
      rows.write(place, half, fmaxf(largest, __shfl_xor_sync(all_lanes, largest, 2)) * rows.unit<factors>());
    }
  }

  __device__ __forceinline__ void finish(int, Held&, Place, Outbox) const {}
};

template <Factors factors>
auto operands_of(const Chunk& chunk, Round round) {
  constexpr Index band_bytes = Index{16} << 20;  // of x, which stays in the cache
  const Matrix x = factors == Factors::bf16 ? chunk.x : chunk.x_codes.pairs();
  const Matrix weight = factors == Factors::bf16 ? chunk.weight : chunk.weight_codes.pairs();
  gemm::DenseOperands<Order::k_major, Order::k_major, factors> operands(x, weight,
                                                                        ceil_div(band_bytes, x.cols * 2));
  if (round == Round::repair) operands.wanted = &chunk.control->overflowed;
  return operands;
}

template <Factors factors>
void launch_powers(const gemm::Launch& launch, const Chunk& chunk, Round round) {
  const bool keep = static_cast<bool>(chunk.powers);
  gemm::launch_product(
      launch, operands_of<factors>(chunk, round),
      Exponentiate<factors>{keep ? gemm::rows_map(chunk.powers) : CUtensorMap{}, Rows(chunk),
                            chunk.references, keep, round == Round::first ? chunk.target_logits : nullptr});
}

template <Factors factors>
void launch_maxima(const gemm::Launch& launch, const Chunk& chunk) {
  gemm::launch_product(launch, operands_of<factors>(chunk, Round::repair), Maximise<factors>{Rows(chunk)});
}

}  // namespace

void exponentiate(const gemm::Launch& launch, const Chunk& chunk, Round round) {
  (chunk.x_codes ? launch_powers<Factors::e4m3> : launch_powers<Factors::bf16>)(launch, chunk, round);
}

void find_maxima(const gemm::Launch& launch, const Chunk& chunk) {
  (chunk.x_codes ? launch_maxima<Factors::e4m3> : launch_maxima<Factors::bf16>)(launch, chunk);
}

}  // namespace sheaf::cuda::head
