#pragma once

#include "cuda/delta/pass.hpp"
#include "cuda/device/warp_mma.cuh"

// A lower triangle lies in device memory as rows of 8 x 8 blocks. One register across a warp is one such
// block, so it is written in whole cache lines with no detour through shared memory.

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

/// Starts to fill `tile`, with zeros above the triangle.
template <int Threads>
__device__ __forceinline__ void load_triangle_async(SharedTile<chunk_size, chunk_size> tile, const Bf16* from,
                                                    unsigned thread) {
  const int line = static_cast<int>(thread % 8);
  const int col = static_cast<int>(thread / 8 % 8);
#pragma unroll
  for (int first = 0; first < 8; first += Threads / 64) {
    const int row = first + static_cast<int>(thread / 64);
    copy_async(tile.address(row * 8, 0, line, col * 8), from + block_offset(row, col) + line * 8, col <= row);
  }
}

}  // namespace sheaf::cuda::delta
