#pragma once

#include "backend/gemm.hpp"
#include "kernels/views.hpp"

namespace sheaf {

/// A small fp32 matrix that one team works on.
using Tile = View2<float>;

/// Tiles' rows are padded to a multiple of this, which keeps vector units full.
inline constexpr Index tile_lanes = 16;

SHEAF_INLINE Index rows_of(const Matrix& matrix) { return matrix.rows; }
SHEAF_INLINE Index cols_of(const Matrix& matrix) { return matrix.cols; }

SHEAF_INLINE Matrix as_matrix(const Tile& tile) {
  return {tile.data(), DType::f32, rows_of(tile), cols_of(tile), static_cast<Index>(tile.stride(0))};
}

SHEAF_INLINE Matrix block(const Matrix& matrix, Index row, Index rows, Index col, Index cols) {
  return matrix.row_range(row, rows).col_range(col, cols);
}

SHEAF_INLINE Tile block(const Tile& tile, Index row, Index rows, Index col, Index cols) {
  return view_of<float>(block(as_matrix(tile), row, rows, col, cols));
}

template <class M>
SHEAF_INLINE M row_block(const M& matrix, Index row, Index rows) {
  return block(matrix, row, rows, 0, cols_of(matrix));
}

template <class M>
SHEAF_INLINE M col_block(const M& matrix, Index col, Index cols) {
  return block(matrix, 0, rows_of(matrix), col, cols);
}

/// A part of one row.
SHEAF_INLINE View1<float> segment(const Tile& tile, Index row, Index col, Index cols) {
  return View1<float>(address(cols, tile, row, col), cols);
}

/// A tile or a matrix of either type, as the argument of a GEMM or a copy.
struct Operand {
  Matrix matrix;
  bool transposed = false;

  // Implicit, so that calls read like the formulas.
  SHEAF_INLINE Operand(const Matrix& stored) : matrix(stored) {}
  SHEAF_INLINE Operand(const Tile& tile) : matrix(as_matrix(tile)) {}
};

SHEAF_INLINE Operand transposed(Operand operand) {
  operand.transposed = true;
  return operand;
}

/// Hands out tiles from a team's own memory. Without memory it only counts, like an `Arena`.
class TileArena {
 public:
  TileArena() = default;
  SHEAF_INLINE explicit TileArena(const View1<float>& memory) : memory_(memory) {}

  SHEAF_INLINE Matrix matrix(DType type, Index rows, Index cols) {
    const Index stride = round_up(cols, tile_lanes);
    const Index floats = round_up(rows * stride * size_of(type) / size_of(DType::f32), tile_lanes);
    float* const data = memory_.data() && floats > 0 ? address(floats, memory_, used_) : nullptr;
    used_ += floats;
    return {data, type, rows, cols, stride};
  }

  SHEAF_INLINE Tile tile(Index rows, Index cols) { return view_of<float>(matrix(DType::f32, rows, cols)); }
  SHEAF_INLINE View1<float> vector(Index size) { return view_of(tile(1, size).data(), size); }

  Index used() const { return used_; }

 private:
  View1<float> memory_;
  Index used_ = 0;
};

}  // namespace sheaf
