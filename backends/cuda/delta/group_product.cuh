#pragma once

#include "cuda/device/hopper_wgmma.cuh"

namespace sheaf::cuda::delta {

/// A warp's 16 rows of a left operand, in registers.
template <int Depth>
struct Operand {
  Fragment block[Depth / 16];

  Operand() = default;

  __device__ __forceinline__ explicit Operand(const Accumulator<Depth>& sum) {
#pragma unroll
    for (int b = 0; b < Depth / 16; ++b) block[b] = sum.fragment(16 * b);
  }

  template <Order order, class Tile>
  __device__ __forceinline__ static Operand load(Tile tile, int first_row) {
    Operand operand;
#pragma unroll
    for (int b = 0; b < Depth / 16; ++b) operand.block[b] = load_fragment<order>(tile, first_row, 16 * b);
    return operand;
  }
};

/// Products of 64 rows by four warps, so that one kernel source serves `wgmma` and `mma.sync`. Each `add`
/// multiplies by a whole tile. It may run in the background from `commit` until `wait` names its sum.
template <bool Wgmma>
struct GroupProduct {
  static constexpr bool in_background = Wgmma && has_wgmma;

  template <Order order, int Cols, int Depth, class Tile>
  __device__ __forceinline__ static void add(Accumulator<Cols>& sum, Operand<Depth> left, Tile right,
                                             bool keep = true) {
    if constexpr (in_background) {
      keep ? begin_products(sum, left.block) : begin_products(left.block);
#pragma unroll
      for (int k = 0; k < Depth; k += 16)
        wgmma(sum, left.block[k / 16], describe<order>(right, 0, k), keep || k > 0);
    } else {
      if (!keep) sum = {};
#pragma unroll
      for (int k = 0; k < Depth; k += 16) multiply_step<order>(sum, left.block[k / 16], right, 0, k);
    }
  }

  template <Order order, int Cols, int Depth, class Tile>
  __device__ __forceinline__ static void add(Accumulator<Cols>& sum, SharedTile<64, Depth> left, Tile right,
                                             bool keep = true) {
    if constexpr (in_background) {
      keep ? begin_products(sum) : begin_products();
#pragma unroll
      for (int k = 0; k < Depth; k += 16) {
        wgmma(sum, describe<Order::k_major>(left, 0, k), describe<order>(right, 0, k), keep || k > 0);
      }
    } else {
      if (!keep) sum = {};
      multiply_tiles<Order::k_major, order>(sum, left, warp_index() % 4 * 16, right, 0);
    }
  }

  /// `add` to zero.
  template <Order order, int Cols, class Left, class Tile>
  __device__ __forceinline__ static void set(Accumulator<Cols>& sum, const Left& left, Tile right) {
    add<order>(sum, left, right, false);
  }

  __device__ __forceinline__ static void commit() {
    if constexpr (in_background) commit_products();
  }

  /// Until at most `Pending` commits are unfinished.
  template <int Pending = 0, class... Sums>
  __device__ __forceinline__ static void wait(Sums&... sums) {
    if constexpr (in_background) wait_products<Pending>(sums...);
  }
};

}  // namespace sheaf::cuda::delta
