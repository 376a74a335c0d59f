#pragma once

#include "cuda/context.hpp"
#include "cuda/device/hopper_map.hpp"
#include "cuda/gemm/tile_sizes.hpp"

namespace sheaf::cuda::gemm {

struct Launch {
  Context context;
  /// Hands out the tiles. An earlier kernel has set it to zero.
  std::int32_t* counter = nullptr;
  /// Neither this GEMM nor the one launched just before it touches what the other writes. So programmatic
  /// dependent launch lets it start on each multiprocessor that the other leaves, which hides the other's
  /// tail.
  bool independent = false;
};

/// A map of `matrix` as `groups` equal ranges of rows. No box reaches from one group into the next.
inline CUtensorMap grouped_map(const Matrix& matrix, Index groups, Index box_rows, Index box_cols) {
  const Index rows = matrix.rows / groups;
  return tensor_map({.data = matrix.data,
                     .type = matrix.type,
                     .extents = {matrix.cols, rows, groups},
                     .strides = {matrix.stride, rows * matrix.stride},
                     .box = {box_cols, box_rows, 1}});
}

inline CUtensorMap panel_map(const Matrix& matrix, Index groups = 1) {
  return grouped_map(matrix, groups, panel, panel);
}

/// Likewise for groups of `cols` columns each, as a transposed copy has them.
inline CUtensorMap side_by_side_map(const Matrix& matrix, Index cols, Index groups) {
  return tensor_map({.data = matrix.data,
                     .extents = {cols, matrix.rows, groups},
                     .strides = {matrix.stride, cols},
                     .box = {panel, panel, 1}});
}

}  // namespace sheaf::cuda::gemm
