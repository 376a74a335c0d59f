#pragma once

#include "cuda/delta/blocked_tile.cuh"
#include "cuda/device/hopper_copy.cuh"

// A lower triangle lies in device memory as a `BlockedTile` without the blocks above the diagonal.

namespace sheaf::cuda::delta {

__device__ __forceinline__ int block_offset(int row, int col) { return (row * (row + 1) / 2 + col) * 64; }

/// Stores the fragment whose corner is at (`row`, `col`), counted in blocks.
__device__ __forceinline__ void store_in_triangle(Bf16* to, int row, int col, const Fragment& f) {
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if (col + j / 2 > row + j % 2) continue;
    reinterpret_cast<std::uint32_t*>(to + block_offset(row + j % 2, col + j / 2))[lane_index()] = f.word[j];
  }
}

using TriangleTile = BlockedTile<chunk_size, chunk_size>;
inline constexpr int triangle_bytes = triangle_elements * 2;

/// One thread starts to fill `tile`. What lies above the triangle stays as it was.
__device__ __forceinline__ void load_triangle(TriangleTile tile, const Bf16* from, Barrier full) {
#pragma unroll
  for (int row = 0; row < chunk_size / 8; ++row) {
    load_bytes(tile.address(row * 8, 0, 0, 0), from + block_offset(row, 0), (row + 1) * tile.block_bytes,
               full);
  }
}

}  // namespace sheaf::cuda::delta
