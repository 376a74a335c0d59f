#pragma once

#include "cuda/attention/tiles.cuh"
#include "cuda/device/hopper_wgmma.cuh"

// The rarer widths. This header needs the one above.
#include <cute/arch/mma_sm90_gmma_ext.hpp>

namespace sheaf::cuda::detail {
SHEAF_WGMMA_WIDTH(80);
SHEAF_WGMMA_WIDTH(192);
}  // namespace sheaf::cuda::detail

namespace sheaf::cuda::attention {

/// The two matmuls that the kernels are made of, by a warpgroup on 64 rows. This is all that differs between
/// the forms for Hopper and for Blackwell. Each call is one group for `wait`.
template <Instruction instruction>
struct Mma {
  static constexpr bool asynchronous = instruction == Instruction::wgmma;
  static constexpr bool available = !asynchronous || has_wgmma;

  /// sum = a · bᵀ
  template <int Cols, class TileA, class TileB>
  __device__ __forceinline__ static void dot_rows(Accumulator<Cols>& sum, TileA a, TileB b) {
    begin(sum);
    steps_from_tile<0>(sum, a, b);
    commit();
  }

  /// The same, with the first columns of `a` in registers and any others in `rest`.
  template <int Cols, int Steps, class TileA, class TileB>
  __device__ __forceinline__ static void dot_rows(Accumulator<Cols>& sum, Fragment (&a)[Steps], TileA rest,
                                                  TileB b) {
    begin(sum, a);
#pragma unroll
    for (int i = 0; i < Steps; ++i) step<Order::k_major>(sum, a[i], b, i * 16, i != 0);
    steps_from_tile<Steps * 16>(sum, rest, b);
    commit();
  }

  /// sum += weights · b
  template <int Cols, int Steps, class Tile>
  __device__ __forceinline__ static void add_rows(Accumulator<Cols>& sum, Fragment (&weights)[Steps],
                                                  Tile b) {
    begin(sum, weights);
#pragma unroll
    for (int i = 0; i < Steps; ++i) step<Order::k_minor>(sum, weights[i], b, i * 16, true);
    commit();
  }

  template <int Pending, int Cols>
  __device__ __forceinline__ static void wait(Accumulator<Cols>& finished) {
    if constexpr (asynchronous) wgmma_wait<Pending>(finished);
  }

  /// Keeps a `wait` behind the arithmetic on `values`, which is to run beside the matmul. ptxas would move
  /// it ahead, unless a branch lies between. So this waits again for a stage that the caller holds.
  template <int Cols, unsigned Stages>
  __device__ __forceinline__ static void finish_first(Accumulator<Cols>& values, Ring<Stages> ring,
                                                      unsigned use) {
    if constexpr (asynchronous) {
      detail::pin(values);
      ring.wait_full(use);
    }
  }

 private:
  template <class... Registers>
  __device__ __forceinline__ static void begin(Registers&... registers) {
    if constexpr (asynchronous) wgmma_fence(registers...);
  }

  __device__ __forceinline__ static void commit() {
    if constexpr (asynchronous) wgmma_commit();
  }

  template <Order order, int Cols, class Left, class Tile>
  __device__ __forceinline__ static void step(Accumulator<Cols>& sum, const Left& a, Tile b, int k,
                                              bool add) {
    if constexpr (asynchronous) {
      wgmma(sum, a, describe<order>(b, 0, k), add);
    } else {
      if (!add) sum = {};
      multiply_step<order>(sum, a, b, 0, k);
    }
  }

  /// `a` holds the columns from `First` on.
  template <int First, int Cols, class TileA, class TileB>
  __device__ __forceinline__ static void steps_from_tile(Accumulator<Cols>& sum, TileA a, TileB b) {
#pragma unroll
    for (int k = First; k < TileB::cols; k += 16) {
      if constexpr (asynchronous) {
        step<Order::k_major>(sum, describe<Order::k_major>(a, 0, k - First), b, k, k != 0);
      } else {
        step<Order::k_major>(sum, load_fragment<Order::k_major>(a, warp_row(), k - First), b, k, k != 0);
      }
    }
  }
};

}  // namespace sheaf::cuda::attention
