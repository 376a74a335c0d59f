#pragma once

#include "cuda/delta/pass.hpp"
#include "cuda/device/warp_mma.cuh"

// States and triangles lie in device memory as rows of 8 x 8 blocks. One register across a warp is one such
// block, so they are written in whole cache lines with no detour through shared memory.

namespace sheaf::cuda::delta {

struct FullBlocks {
  int per_row;
  __device__ __forceinline__ bool holds(int /*row*/, int /*col*/) const { return true; }
  __device__ __forceinline__ int offset(int row, int col) const { return (row * per_row + col) * 64; }
};

struct LowerBlocks {
  __device__ __forceinline__ bool holds(int row, int col) const { return col <= row; }
  __device__ __forceinline__ int offset(int row, int col) const { return (row * (row + 1) / 2 + col) * 64; }
};

/// Stores the fragment whose corner is at (`row`, `col`), counted in blocks.
template <class Blocks>
__device__ __forceinline__ void store_blocks(Bf16* to, Blocks blocks, int row, int col, const Fragment& f) {
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if (!blocks.holds(row + j % 2, col + j / 2)) continue;
    reinterpret_cast<std::uint32_t*>(to + blocks.offset(row + j % 2, col + j / 2))[lane_index()] = f.word[j];
  }
}

/// Starts to fill `tile`, with zeros for the blocks that are not stored, and for all unless `present`.
template <int Threads, class Tile, class Blocks>
__device__ __forceinline__ void load_blocks_async(Tile tile, const Bf16* from, Blocks blocks,
                                                  bool present = true) {
  static_assert(Threads % Tile::cols == 0);
  const int line = static_cast<int>(threadIdx.x % 8);
  const int col = static_cast<int>(threadIdx.x % Tile::cols / 8);
  const int first = static_cast<int>(threadIdx.x / Tile::cols);
#pragma unroll
  for (int step = 0; step < Tile::rows / 8; step += Threads / Tile::cols) {
    const int row = first + step;
    copy_async(tile.address(first * 8 + line, col * 8) + step * 16 * Tile::panel_cols,
               from + blocks.offset(row, col) + line * 8, present && blocks.holds(row, col));
  }
}

}  // namespace sheaf::cuda::delta
