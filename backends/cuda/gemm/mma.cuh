#pragma once

#include "cuda/device/hopper_wgmma.cuh"

// The instructions for each type of operand. A pair of fp8 codes takes the place of one bf16 value, in tensor
// maps, panels and fragments alike, so nothing else in the kernel knows the type.

namespace sheaf::cuda::gemm {

/// With fp8 the right operand is `k_major`, and Hopper's `wgmma` keeps only about 14 bits of the sum.
enum class OperandTypes : std::uint8_t { bf16, e4m3, e5m2_by_e4m3, e4m3_by_e5m2 };

/// For a lane's two rows.
struct RowScales {
  float value[2] = {1, 1};

  /// Of an accumulator's value `i`.
  __device__ __forceinline__ float of(int i) const { return value[i / 2 % 2]; }
};

/// `row` is the warp's first. `step` may be one past the last.
template <class Operands>
__device__ __forceinline__ RowScales row_scales(const Operands& operands, int row, int step) {
  if constexpr (requires { operands.row_scale(row, step); }) {
    const int upper = row + lane_index() / 4;
    return {{operands.row_scale(upper, step), operands.row_scale(upper + 8, step)}};
  } else {
    return {};
  }
}

/// Whether the left operand is in fp8 and `k_minor`, which no instruction takes. Its two panels then lie one
/// after the other along the sum, and `load_codes` transposes them. It must promote.
template <class Operands>
inline constexpr bool turns_left =
    Operands::types != OperandTypes::bf16 && Operands::left_order == Order::k_minor;

/// The 16 rows from `m` on, for the 32 bytes from pair `k` on. From a `k_minor` tile they come interleaved:
/// the fragment's upper half has the even rows.
template <Order order, class Tile>
__device__ __forceinline__ Fragment load_codes(Tile tile, int m, int k) {
  if constexpr (order == Order::k_major) {
    return load_fragment<order>(tile, m, k);
  } else {
    // `ldmatrix` transposes pairs, so each word has two rows at two places of the sum. A lane's four places
    // come from two words, which half of the lanes get in the other order, to avoid bank conflicts.
    const unsigned lane = lane_index();
    const unsigned place = lane / 16 * 16 + lane % 8 / 2 * 4 + (lane / 8 ^ lane / 4) % 2 * 2 + lane % 2;
    const auto [word] = load_transposed(tile.address(place, m / 2) + 2 * k * Tile::cols * 2);
    const unsigned even = lane % 4 < 2 ? 0x6420 : 0x2064;
    const unsigned odd = even + 0x1111;
    return {{__byte_perm(word[0], word[1], even), __byte_perm(word[0], word[1], odd),
             __byte_perm(word[2], word[3], even), __byte_perm(word[2], word[3], odd)}};
  }
}

/// sum = (add ? sum : 0) + a · b, for 32 bytes along k.
template <OperandTypes types, Order a_order, Order b_order>
__device__ __forceinline__ void start_mma(Accumulator<256>& sum, Descriptor<a_order> a, Descriptor<b_order> b,
                                          bool add) {
  if constexpr (types == OperandTypes::bf16) {
    wgmma(sum, a, b, add);
  } else {
    static_assert(a_order == Order::k_major && b_order == Order::k_major &&
                  types != OperandTypes::e4m3_by_e5m2);
    using Instruction =
        std::conditional_t<types == OperandTypes::e4m3, cute::SM90::GMMA::MMA_64x256x32_F32E4M3E4M3_SS_TN<>,
                           cute::SM90::GMMA::MMA_64x256x32_F32E5M2E4M3_SS_TN<>>;
    detail::issue<Instruction>(sum, add, std::make_integer_sequence<int, 128>{}, a.bits, b.bits);
  }
}

/// sum += (rows `m` to `m + 15` of a) · b, for whole tiles of fp8: half of the columns at a time, since the
/// registers hold no more. The other warpgroup's matmuls cover the additions. Calls `release` once it has
/// read the tiles.
template <OperandTypes types, Order a_order, class TileA, class TileB, class Release>
__device__ __forceinline__ void add_promoted(Accumulator<256>& sum, Accumulator<128>& part, TileA a, int m,
                                             TileB b, RowScales scales, Release release) {
  using namespace cute::SM90::GMMA;
  using Half = Accumulator<128>;
  constexpr std::make_integer_sequence<int, Half::size> values;
  static_assert((a_order == Order::k_major) == (types == OperandTypes::e4m3));
  [[maybe_unused]] Fragment left[TileA::cols / 16];
  if constexpr (a_order == Order::k_minor) {
#pragma unroll
    for (int k = 0; k < TileA::cols; k += 16) left[k / 16] = load_codes<a_order>(a, m, k);
    detail::pin(left);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    wgmma_fence(part);
#pragma unroll
    for (int k = 0; k < TileA::cols; k += 16) {
      const auto right = describe<Order::k_major>(b, half * Half::cols, k).bits;
      if constexpr (a_order == Order::k_major) {
        detail::issue<MMA_64x128x32_F32E4M3E4M3_SS_TN<>>(part, k > 0, values, describe<a_order>(a, 0, k).bits,
                                                         right);
      } else {
        using Instruction =
            std::conditional_t<types == OperandTypes::e5m2_by_e4m3, MMA_64x128x32_F32E5M2E4M3_RS_TN<>,
                               MMA_64x128x32_F32E4M3E5M2_RS_TN<>>;
        const auto& word = left[k / 16].word;
        detail::issue<Instruction>(part, k > 0, values, word[0], word[1], word[2], word[3], right);
      }
    }
    wgmma_commit();
    wgmma_wait<0>(part);
    if (half == 1) release();
#pragma unroll
    for (int i = 0; i < Half::size; ++i) sum.value[half * Half::size + i] += part.value[i] * scales.of(i);
    detail::pin(sum);
  }
}

template <OperandTypes types>
__device__ __forceinline__ void mma_fp8(float* sum, const Fragment& a, std::uint32_t b0, std::uint32_t b1) {
#define SHEAF_MMA_FP8(types)                                       \
  asm("mma.sync.aligned.m16n8k32.row.col.f32." types               \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])     \
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), "r"(b1))
  if constexpr (types == OperandTypes::e4m3) SHEAF_MMA_FP8("e4m3.e4m3");
  if constexpr (types == OperandTypes::e5m2_by_e4m3) SHEAF_MMA_FP8("e5m2.e4m3");
  if constexpr (types == OperandTypes::e4m3_by_e5m2) SHEAF_MMA_FP8("e4m3.e5m2");
#undef SHEAF_MMA_FP8
}

/// sum += (rows `m` to `m + 15` of a) · b, over the whole depth of `a`, with `mma.sync`.
template <OperandTypes types, Order a_order, Order b_order, int Cols, class TileA, class TileB>
__device__ __forceinline__ void add_mma(Accumulator<Cols>& sum, TileA a, int m, TileB b, RowScales scales) {
  if constexpr (types == OperandTypes::bf16) {
    multiply_tiles<a_order, b_order>(sum, a, m, b, 0);
  } else {
    Fragment left[TileA::cols / 16];
#pragma unroll
    for (int k = 0; k < TileA::cols; k += 16) left[k / 16] = load_codes<a_order>(a, m, k);
#pragma unroll
    for (int col = 0; col < Cols; col += 16) {
      float part[8] = {};
#pragma unroll
      for (int k = 0; k < TileA::cols; k += 16) {
        const Fragment right = load_fragment<b_order>(b, col, k);
        mma_fp8<types>(part, left[k / 16], right.word[0], right.word[2]);
        mma_fp8<types>(part + 4, left[k / 16], right.word[1], right.word[3]);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) sum.value[col / 2 + i] += part[i] * scales.of(i);
    }
  }
}

}  // namespace sheaf::cuda::gemm
