#pragma once

#include "cuda/device/bands.cuh"
#include "cuda/gemm/tile_sizes.hpp"
#include "cuda/quant/convert.cuh"

// Square tiles of codes, for kernels that write a matrix transposed. A thread has one patch of a tile.

namespace sheaf::cuda::fp8 {

inline constexpr int tile = Codes::line;
inline constexpr int patch = 8;
inline constexpr int patches = tile / patch;
inline constexpr int tile_threads = patches * patches;

/// This thread's part of the tile at (`top`, `left`).
struct Patch {
  Index top;
  Index left;
  uint2 codes[patch];  ///< by row

  __device__ __forceinline__ static int down() { return static_cast<int>(threadIdx.x / patches); }
  __device__ __forceinline__ static int across() { return static_cast<int>(threadIdx.x % patches); }
  __device__ __forceinline__ Index row(int i) const { return top + down() * patch + i; }
  __device__ __forceinline__ Index col() const { return left + across() * patch; }

  __device__ __forceinline__ void load(const Codes& from) {
#pragma unroll
    for (int i = 0; i < patch; ++i) {
      const auto* const eight = reinterpret_cast<const uint2*>(from.data + row(i) * from.stride + col());
      codes[i] = row(i) < from.rows ? __ldcs(eight) : uint2{};
    }
  }

  __device__ __forceinline__ void store(const Codes& to) const {
#pragma unroll
    for (int i = 0; i < patch; ++i) store_eight(to, row(i), col(), codes[i]);
  }

  /// By the whole block, which must synchronise before it calls this again.
  __device__ __forceinline__ void store_transposed(const Codes& to) const {
    // The exclusive or keeps both the writes and the reads free of bank conflicts.
    __shared__ uint2 turned[tile][patches];
    const int slot = down() ^ across();
    const auto turn = [&](int first, std::uint32_t uint2::* half) {
      const uint4 upper = transposed(codes[0].*half, codes[1].*half, codes[2].*half, codes[3].*half);
      const uint4 lower = transposed(codes[4].*half, codes[5].*half, codes[6].*half, codes[7].*half);
      turned[first][slot] = {upper.x, lower.x};
      turned[first + 1][slot] = {upper.y, lower.y};
      turned[first + 2][slot] = {upper.z, lower.z};
      turned[first + 3][slot] = {upper.w, lower.w};
    };
    turn(across() * patch, &uint2::x);
    turn(across() * patch + 4, &uint2::y);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < patch; ++i) {
      store_eight(to, left + down() * patch + i, top + across() * patch, turned[down() * patch + i][slot]);
    }
  }

 private:
  __device__ __forceinline__ static void store_eight(const Codes& to, Index row, Index col, uint2 eight) {
    if (row < to.rows) *reinterpret_cast<uint2*>(to.data + row * to.stride + col) = eight;
  }
};

}  // namespace sheaf::cuda::fp8
