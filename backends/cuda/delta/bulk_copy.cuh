#pragma once

#include "cuda/delta/pass.hpp"
#include "cuda/device/hopper_copy.cuh"
#include "cuda/device/hopper_map.hpp"

// Chunks and states move by bulk copies, which cost the warps no registers and never stall them. One thread
// calls each function here.

namespace sheaf::cuda::delta {

inline constexpr int panel_cols = 64;

/// Moves a chunk's rows of a matrix, 64 columns at a time, and touches none of the rows after them.
///
/// Its second and third dimensions both step by one row, from 64 rows before the matrix. A box that starts at
/// (64 - length, first_row + length) begins at the first row and leaves the second dimension after `length`.
/// There a load gives zeros and a store stops.
struct RowMap {
  CUtensorMap map;

  static RowMap of(const MatrixOf<Bf16>& matrix, Index first_col = 0) {
    const auto start =
        reinterpret_cast<std::uintptr_t>(matrix.data + first_col) - chunk_size * matrix.stride * 2;
    return {tensor_map({.data = reinterpret_cast<const void*>(start),
                        .extents = {matrix.cols - first_col, chunk_size, matrix.rows + 1},
                        .strides = {matrix.stride, matrix.stride},
                        .box = {panel_cols, chunk_size, 1}})};
  }

  // The matrix's columns are heads of `Size`.

  template <int Size>
  __device__ __forceinline__ void load(SharedTile<chunk_size, Size> tile, Span span, int head,
                                       Barrier full) const {
    for_each_box<Size>(span, head, [&](int offset, int x, int y, int z) {
      load_box(tile.base + offset, map, x, y, z, full);
    });
  }

  template <int Size>
  __device__ __forceinline__ void store(SharedTile<chunk_size, Size> tile, Span span, int head) const {
    for_each_box<Size>(span, head,
                       [&](int offset, int x, int y, int z) { store_box(map, x, y, z, tile.base + offset); });
  }

  template <int Size>
  __device__ __forceinline__ void prefetch(Span span, int head) const {
    for_each_box<Size>(span, head, [&](int, int x, int y, int z) { prefetch_box(map, x, y, z); });
  }

  /// Calls `visit(offset in the tile, coordinates...)`.
  template <int Size, class Visit>
  __device__ __forceinline__ static void for_each_box(Span span, int head, Visit visit) {
#pragma unroll
    for (int col = 0; col < Size; col += panel_cols) {
      visit(col * chunk_size * 2, head * Size + col, chunk_size - span.length, span.first_row + span.length);
    }
  }
};

/// Moves `Rows` rows at a time of the states Sᵀ, each stored as its tile's panels one below the other.
///
/// A state is named by the row that it precedes. A whole chunk lies before each such row, so `row / 64` gives
/// each its own place, however many documents there are.
template <int Size, int Rows>
struct StateMap {
  static constexpr int state_rows = Size * Size / panel_cols;

  CUtensorMap map;

  static StateMap of(const Bf16* states, const DeltaShape& shape) {
    const Index count = ceil_div(shape.rows, chunk_rows) * shape.value_heads;
    return {tensor_map({.data = states,
                        .extents = {panel_cols, state_rows, count},
                        .strides = {panel_cols, Size * Size},
                        .box = {panel_cols, Rows, 1}})};
  }

  __device__ __forceinline__ static int place(const Pass& pass, int row, int head) {
    return row / chunk_size * pass.value_heads() + head;
  }

  /// A place of -1 gives zeros.
  __device__ __forceinline__ void load(SharedTile<Size, Size> tile, int place, Barrier full) const {
    static_assert(Rows == state_rows);
    load_box(tile.base, map, 0, 0, place, full);
  }

  __device__ __forceinline__ void store(SharedTile<Size, Size> tile, int place, int first_row) const {
#pragma unroll
    for (int row = 0; row < state_rows; row += Size) {
      store_box(map, 0, row + first_row, place, tile.base + (row + first_row) * panel_cols * 2);
    }
  }
};

}  // namespace sheaf::cuda::delta
