#pragma once

#include "cuda/device/bands.cuh"
#include "cuda/experts/kernels.hpp"
#include "cuda/gemm/kernel.cuh"

namespace sheaf::cuda::experts {

using gemm::Corner;
using gemm::count_of;
using gemm::panel;
using gemm::Tile;

/// How a GEMM meets gate and up, which are groups of their own in the tensor maps.
enum class Halves : std::uint8_t {
  none,
  side_by_side,  ///< a tile's columns are the gate's, and then the same of up
  in_turn,       ///< the sum runs over the gate's columns, and then over up's
};

template <Halves halves>
inline constexpr int tile_span = halves == Halves::side_by_side ? gemm::tile_cols / 2 : gemm::tile_cols;

/// Of `Bands`, for tiles of `cluster` blocks. Narrow experts need none: whole rows of tiles run together.
inline int band_height(int tiles_across, int cluster) { return tiles_across <= 8 ? 1 : 16 / cluster; }

}  // namespace sheaf::cuda::experts
