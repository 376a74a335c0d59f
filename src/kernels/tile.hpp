#pragma once

#include <cfloat>

#include "backend/gemm.hpp"
#include "core/team_intrinsics.hpp"
#include "kernels/views.hpp"

namespace sheaf {

#ifdef SHEAF_GPU_COMPILER

/// A row or a column within a tile.
using Offset = int;

// A Kokkos view has 64-bit extents, and takes a 64-bit division to make. A team has dozens of them, so on a
// GPU these stand in.

template <class T>
struct RowView {
  T* first = nullptr;
  int size = 0;

  SHEAF_INLINE T& operator()(int i) const { return in_device_memory(first)[i]; }
  SHEAF_INLINE T* data() const { return first; }
  SHEAF_INLINE int extent(int /*rank*/) const { return size; }
};

template <class T>
struct TileView {
  using value_type = T;

  T* first = nullptr;
  int rows = 0;
  int cols = 0;
  int row_step = 0;

  SHEAF_INLINE T& operator()(int row, int col) const { return in_device_memory(first)[row * row_step + col]; }
  SHEAF_INLINE T* data() const { return first; }
  SHEAF_INLINE int extent(int rank) const { return rank == 0 ? rows : cols; }
  SHEAF_INLINE int stride(int /*rank*/) const { return row_step; }
};

template <class T>
SHEAF_INLINE RowView<T> row_of(T* data, Index size) {
  return {data, static_cast<int>(size)};
}

template <class T, class Void>
SHEAF_INLINE TileView<T> tile_of(const BasicMatrix<Void>& matrix) {
  return {static_cast<T*>(matrix.data), static_cast<int>(matrix.rows), static_cast<int>(matrix.cols),
          static_cast<int>(matrix.stride)};
}

#else

using Offset = Index;
template <class T>
using RowView = View1<T>;
template <class T>
using TileView = View2<T>;

template <class T>
SHEAF_INLINE RowView<T> row_of(T* data, Index size) {
  return view_of(data, size);
}

template <class T, class Void>
SHEAF_INLINE TileView<T> tile_of(const BasicMatrix<Void>& matrix) {
  return view_of<T>(matrix);
}

#endif

/// A small fp32 matrix that one team works on. It spans fewer than 2^31 elements.
using Tile = TileView<float>;
using Row = RowView<float>;

/// Tiles' rows are padded to a multiple of this, which keeps vector units full.
inline constexpr Index tile_lanes = 16;

SHEAF_INLINE Index rows_of(const Matrix& matrix) { return matrix.rows; }
SHEAF_INLINE Index cols_of(const Matrix& matrix) { return matrix.cols; }

SHEAF_INLINE Matrix as_matrix(const Tile& tile) {
  return {tile.data(), DType::f32, rows_of(tile), cols_of(tile), static_cast<Index>(tile.stride(0))};
}

SHEAF_INLINE Tile as_tile(const Matrix& matrix) { return tile_of<float>(matrix); }

SHEAF_INLINE Matrix block(const Matrix& matrix, Index row, Index rows, Index col, Index cols) {
  return matrix.row_range(row, rows).col_range(col, cols);
}

SHEAF_INLINE Tile block(const Tile& tile, Index row, Index rows, Index col, Index cols) {
  return as_tile(block(as_matrix(tile), row, rows, col, cols));
}

template <class M>
SHEAF_INLINE M row_block(const M& matrix, Index row, Index rows) {
  return block(matrix, row, rows, 0, cols_of(matrix));
}

template <class M>
SHEAF_INLINE M col_block(const M& matrix, Index col, Index cols) {
  return block(matrix, 0, rows_of(matrix), col, cols);
}

/// A part of one row of an fp32 matrix.
SHEAF_INLINE Row segment(const Matrix& matrix, Index row, Index col, Index cols) {
  return row_of(static_cast<float*>(block(matrix, row, 1, col, cols).data), cols);
}

SHEAF_INLINE Row segment(const Tile& tile, Index row, Index col, Index cols) {
  return segment(as_matrix(tile), row, col, cols);
}

/// Calls `body` with a view of the matrix in its own type, const for a `ConstMatrix`.
template <class Void, class Body>
SHEAF_INLINE void with_view(const BasicMatrix<Void>& matrix, const Body& body) {
  if (matrix.type == DType::f32) {
    body(tile_of<std::conditional_t<std::is_const_v<Void>, const float, float>>(matrix));
  } else {
    body(tile_of<std::conditional_t<std::is_const_v<Void>, const Bf16, Bf16>>(matrix));
  }
}

/// A view of a matrix that has the type of another view.
template <class View>
SHEAF_INLINE View view_like(const View& /*other*/, const Matrix& matrix) {
  return tile_of<typename View::value_type>(matrix);
}

template <class T>
SHEAF_INLINE float widened(const T& element) {
  return static_cast<float>(element);
}

template <class To, class From>
SHEAF_INLINE void convert(To& to, const From& from) {
  // By member: the vectoriser gives up on copies of whole structures.
  if constexpr (std::is_same_v<To, float>) {
    to = static_cast<float>(from);
  } else if constexpr (std::is_same_v<From, float>) {
    to.bits = Bf16(from).bits;
  } else {
    to.bits = from.bits;
  }
}

struct JoinSum {
  static constexpr float identity = 0.0F;
  SHEAF_INLINE float operator()(float a, float b) const { return a + b; }
};

struct JoinMax {
  static constexpr float identity = -FLT_MAX;
  SHEAF_INLINE float operator()(float a, float b) const { return a > b ? a : b; }
};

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
  SHEAF_INLINE explicit TileArena(const Row& memory) : memory_(memory) {}

  SHEAF_INLINE Matrix matrix(DType type, Index rows, Index cols) {
    const Index stride = round_up(cols, tile_lanes);
    const Index floats = round_up(rows * stride * size_of(type) / size_of(DType::f32), tile_lanes);
    assert(!memory_.data() || used_ + floats <= rows_of(memory_));
    float* const data = memory_.data() ? memory_.data() + used_ : nullptr;
    used_ += floats;
    return {data, type, rows, cols, stride};
  }

  SHEAF_INLINE Tile tile(Index rows, Index cols) { return as_tile(matrix(DType::f32, rows, cols)); }
  SHEAF_INLINE Row vector(Index size) { return row_of(tile(1, size).data(), size); }

  Index used() const { return used_; }

 private:
  Row memory_;
  Index used_ = 0;
};

}  // namespace sheaf
