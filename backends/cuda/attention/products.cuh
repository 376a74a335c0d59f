#pragma once

#include "cuda/attention/attention.hpp"
#include "cuda/device/hopper_wgmma.cuh"

// The rarer widths. This header needs the one above.
#include <cute/arch/mma_sm90_gmma_ext.hpp>

namespace sheaf::cuda::detail {
SHEAF_WGMMA_WIDTH(80);
}

namespace sheaf::cuda::attention {

/// The two products that the kernels are made of, by a warpgroup on 64 rows. This is all that differs between
/// the forms for Hopper and for Blackwell. Each call is one group for `wait`.
template <TensorCores cores>
struct Products {
  static constexpr bool asynchronous = cores == TensorCores::warpgroup;
  static constexpr bool available = !asynchronous || has_wgmma;

  /// sum = a · bᵀ
  template <int Cols, class TileA, class TileB>
  __device__ __forceinline__ static void dot_rows(Accumulator<Cols>& sum, TileA a, TileB b) {
    if constexpr (asynchronous) {
      begin_products(sum);
#pragma unroll
      for (int k = 0; k < TileA::cols; k += 16) {
        wgmma(sum, describe<Order::k_major>(a, 0, k), describe<Order::k_major>(b, 0, k), k != 0);
      }
      commit_products();
    } else {
      sum = {};
      multiply_tiles<Order::k_major, Order::k_major>(sum, a, warp_index() % 4 * 16, b, 0);
    }
  }

  /// sum += weights · b
  template <int Cols, int Steps, class Tile>
  __device__ __forceinline__ static void add_rows(Accumulator<Cols>& sum, Fragment (&weights)[Steps],
                                                  Tile b) {
    if constexpr (asynchronous) {
      begin_products(sum, weights);
#pragma unroll
      for (int step = 0; step < Steps; ++step) {
        wgmma(sum, weights[step], describe<Order::k_minor>(b, 0, step * 16));
      }
      commit_products();
    } else {
#pragma unroll
      for (int step = 0; step < Steps; ++step)
        multiply_step<Order::k_minor>(sum, weights[step], b, 0, step * 16);
    }
  }

  template <int Pending, int Cols>
  __device__ __forceinline__ static void wait(Accumulator<Cols>& finished) {
    if constexpr (asynchronous) wait_products<Pending>(finished);
  }
};

}  // namespace sheaf::cuda::attention
