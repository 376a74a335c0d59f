#pragma once

#include <algorithm>

#include "cuda/device/bands.cuh"
#include "cuda/gemm/kernel.cuh"

namespace sheaf::cuda::gemm {

/// The operands of one plain GEMM. Tiles run down a band of rows before they move right, so that a band
/// of the left operand stays in the cache while the right one streams past.
template <Order LeftOrder, Order RightOrder, OperandTypes Types = OperandTypes::bf16>
struct DenseOperands {
  static constexpr int cluster = 2;
  static constexpr OperandTypes types = Types;
  static constexpr bool promotes = false;
  static constexpr bool gathers = false;
  static constexpr Order left_order = LeftOrder;
  static constexpr Order right_order = RightOrder;

  CUtensorMap left;
  CUtensorMap right;
  int rows;
  Bands tiles;
  int steps;
  const std::int32_t* wanted = nullptr;  ///< optional: the GEMM runs only if this is not zero

  DenseOperands(const Matrix& a, const Matrix& b, Index band_rows)
      : left(panel_map(a)),
        right(panel_map(b)),
        rows(static_cast<int>(left_order == Order::k_major ? a.rows : a.cols)),
        tiles{count_of(rows, cluster * tile_rows),
              count_of(right_order == Order::k_major ? b.rows : b.cols, tile_cols),
              count_of(std::min<Index>(band_rows, rows), cluster * tile_rows)},
        steps(count_of(left_order == Order::k_major ? a.cols : a.rows, panel)) {}

  __device__ __forceinline__ Tile tile(int index, int rank) const {
    if (index >= tiles.count() || (wanted != nullptr && *wanted == 0)) return {};
    const int2 at = tiles[index];
    const int row = (at.x * cluster + rank) * tile_rows;
    return {.row = row, .col = at.y * tile_cols, .rows = min(rows - row, tile_rows), .steps = steps};
  }

  __device__ __forceinline__ Corner left_corner(const Tile& tile, int step, int index) const {
    return corner<left_order>(tile.row + index * panel, step * panel, 0);
  }

  __device__ __forceinline__ Corner right_corner(const Tile& tile, int step, int index) const {
    return corner<right_order>(tile.col + index * panel, step * panel, 0);
  }
};

}  // namespace sheaf::cuda::gemm
