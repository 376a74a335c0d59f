#pragma once

#include <cstdint>

#include "core/matrix.hpp"
#include "cuda/context.hpp"
#include "cuda/device/hopper_map.hpp"
#include "cuda/instruction.hpp"

// What host code needs to know of the persistent product kernel in "cuda/gemm/kernel.cuh".

namespace sheaf::cuda::gemm {

/// Operands move in square panels. A block's tile is 2 x 4 panels, and it sums one panel's depth a step.
inline constexpr int panel = 64;
inline constexpr int tile_rows = 2 * panel;
inline constexpr int tile_cols = 4 * panel;
/// Each warp that multiplies owns this many whole rows of the tile.
inline constexpr int warp_rows = 16;

/// Why the kernel cannot run for this type on this GPU; null if it can.
inline const char* obstacle(const Context& context, DType type, Instruction instruction) {
  if (type != DType::bf16) return "it needs bf16";
  if (context.compute_capability < 90) return "it needs compute capability 9.0 or later";
  if (instruction == Instruction::wgmma && context.compute_capability != 90)
    return "wgmma needs a Hopper GPU";
  return nullptr;
}

constexpr int count_of(Index extent, int part) { return static_cast<int>(ceil_div(extent, part)); }

/// For kernels with 16-byte accesses.
inline void require_aligned(const Matrix& matrix, const char* name) {
  if (reinterpret_cast<std::uintptr_t>(matrix.data) % 16 != 0 ||
      matrix.stride * size_of(matrix.type) % 16 != 0) {
    throw Error(std::string(name) + ": the cuda backend needs rows that start on 16-byte boundaries");
  }
}

struct Launch {
  Context context;
  Instruction instruction = Instruction::wgmma;
  /// Hands out the tiles. An earlier kernel has set it to zero.
  std::int32_t* counter = nullptr;
  /// This product shares nothing that it or the product launched just before it writes. So it may take over
  /// each multiprocessor that the other leaves, and their uneven ends cost no time.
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

}  // namespace sheaf::cuda::gemm
