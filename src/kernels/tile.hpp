#pragma once

#include "backend/product.hpp"

namespace sheaf {

/// A small fp32 matrix that one team works on.
using Tile = MatrixOf<float>;

/// Loops over a tile's row may run on to the next multiple of this, which keeps vector units full.
inline constexpr Index tile_lanes = 16;

SHEAF_INLINE Matrix as_matrix(const Tile& tile) {
  return {tile.data, DType::f32, tile.rows, tile.cols, tile.stride};
}

SHEAF_INLINE Tile block(const Tile& tile, Index row, Index rows, Index col, Index cols) {
  return {tile.row(row) + col, rows, cols, tile.stride};
}

SHEAF_INLINE Matrix block(const Matrix& matrix, Index row, Index rows, Index col, Index cols) {
  char* const first = static_cast<char*>(matrix.data) + (row * matrix.stride + col) * size_of(matrix.type);
  return {first, matrix.type, rows, cols, matrix.stride};
}

template <class M>
SHEAF_INLINE M row_block(const M& matrix, Index row, Index rows) {
  return block(matrix, row, rows, 0, matrix.cols);
}

template <class M>
SHEAF_INLINE M col_block(const M& matrix, Index col, Index cols) {
  return block(matrix, 0, matrix.rows, col, cols);
}

/// A tile or a matrix of either type, as the argument of a product or a copy.
struct Operand {
  Matrix matrix;
  bool transposed = false;

  // NOLINTBEGIN(google-explicit-constructor): calls then read like the formulas
  SHEAF_INLINE Operand(const Matrix& stored) : matrix(stored) {}
  SHEAF_INLINE Operand(const Tile& tile) : matrix(as_matrix(tile)) {}
  // NOLINTEND(google-explicit-constructor)
};

SHEAF_INLINE Operand transposed(Operand operand) {
  operand.transposed = true;
  return operand;
}

/// Hands out tiles from a team's own memory. Without memory it only counts, like an `Arena`.
class TileArena {
 public:
  TileArena() = default;
  SHEAF_INLINE explicit TileArena(float* memory) : memory_(memory) {}

  SHEAF_INLINE Tile tile(Index rows, Index cols) {
    const Tile taken{memory_ ? memory_ + used_ : nullptr, rows, cols, round_up(cols, tile_lanes)};
    used_ += rows * taken.stride;
    return taken;
  }

  SHEAF_INLINE Matrix matrix(DType type, Index rows, Index cols) {
    const Index stride = round_up(cols, tile_lanes);
    return {vector(rows * stride * size_of(type) / size_of(DType::f32)), type, rows, cols, stride};
  }

  SHEAF_INLINE float* vector(Index size) { return tile(1, size).data; }

  Index used() const { return used_; }

 private:
  float* memory_ = nullptr;
  Index used_ = 0;
};

/// Where a backend plugs its own arithmetic into the tiled operations. The functions run on one host
/// thread; without them the teams use Kokkos loops and Kokkos Kernels, on any device.
struct TileMath {
  const char* name = "portable";
  /// Unlike `Backend::multiply`, it takes any mix of types.
  void (*multiply)(const Product& product) = nullptr;
  /// See `TileTeam::solve`.
  void (*solve)(const Operand& lower, const Tile& x) = nullptr;
};

}  // namespace sheaf
