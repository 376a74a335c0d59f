#pragma once

#include <cstdint>

#include "cuda/device/hopper_copy.cuh"
#include "cuda/gemm/launch.hpp"

// The shared memory through which the warps of the GEMM kernel work together.

namespace sheaf::cuda::gemm {

inline constexpr int consumer_warps = tile_rows / warp_rows;
inline constexpr int gather_warps = tile_rows / panel;
inline constexpr int panel_bytes = panel * panel * 2;

/// One block's share of the output.
struct alignas(16) Tile {
  int group = 0;
  int row = 0;
  int col = 0;
  int rows = 0;   ///< the panels of rows from this many on are skipped
  int first = 0;  ///< where the sum starts
  int steps = 0;  ///< at least 1; 0 says that no tile is left
  int end = 0;    ///< of the sum, if rows are gathered along it
};

/// Where a panel starts, in the coordinates of its tensor map.
struct Corner {
  int x;
  int y;
  int z;
};

template <Order order>
__device__ __forceinline__ Corner corner(int outer, int k, int group) {
  return order == Order::k_major ? Corner{k, outer, group} : Corner{outer, k, group};
}

/// One of the block's warps asks for a tile, and the scheduler sends it to all warps of the cluster.
struct TileQueue {
  /// More than any warp can be behind, so an entry has been read by the time that it is reused.
  static constexpr unsigned length = 16;
  static constexpr int bytes = length * (sizeof(Tile) + Barrier::bytes) + Barrier::bytes;

  std::uint32_t base;

  __device__ __forceinline__ std::uint32_t entry(unsigned n) const {
    return base + n % length * sizeof(Tile);
  }
  __device__ __forceinline__ Barrier filled(unsigned n) const { return barriers()[n % length]; }
  __device__ __forceinline__ Barrier wanted() const { return barriers()[length]; }

  __device__ __forceinline__ void init() const {
    for (unsigned n = 0; n <= length; ++n) barriers()[n].init(1);
  }

  __device__ __forceinline__ Tile receive(unsigned n) const {
    filled(n).wait(n / length % 2);
    return shared_at<Tile>(entry(n));
  }

  template <int Cluster>
  __device__ __forceinline__ void send(unsigned n, unsigned rank, const Tile& tile) const {
    if constexpr (Cluster == 1) {
      shared_at<Tile>(entry(n)) = tile;
      filled(n).arrive();
    } else {
      asm volatile(
          "{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 done, %1, %2;"
          "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [done], 28;"
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, [done];"
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [to + 16], {%7, %8}, [done];"
          "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [to + 24], %9, [done]; }" ::"r"(
              entry(n)),
          "r"(filled(n).address), "r"(rank), "r"(tile.group), "r"(tile.row), "r"(tile.col), "r"(tile.rows),
          "r"(tile.first), "r"(tile.steps), "r"(tile.end)
          : "memory");
    }
  }

 private:
  __device__ __forceinline__ Barrier barriers() const { return {base + length * unsigned{sizeof(Tile)}}; }
};

/// Lists of rows to gather: the tile's rows, or two panels along the sum.
struct ListQueue {
  static constexpr unsigned length = 4;
  static constexpr int rows = 2 * panel;
  static constexpr int list_bytes = rows * sizeof(std::int32_t);
  static constexpr int bytes = length * list_bytes + Ring<length>::bytes;

  std::uint32_t base;

  __device__ __forceinline__ std::uint32_t list(unsigned n) const { return base + n % length * list_bytes; }
  __device__ __forceinline__ Ring<length> ring() const { return {{base + length * list_bytes}}; }
};

struct Pipeline {
  static constexpr unsigned stages = 4;
  static constexpr int stage_bytes = (tile_rows + tile_cols) / panel * panel_bytes;
  /// For each consumer warp's output on its way to device memory.
  static constexpr int staging_bytes = 4096;
  static constexpr int staging_at = stages * stage_bytes;
  static constexpr int ring_at = staging_at + consumer_warps * staging_bytes;
  static constexpr int lists_at = ring_at + Ring<stages>::bytes;
  static constexpr int queue_at = lists_at + ListQueue::bytes;
  static constexpr int bytes = queue_at + TileQueue::bytes;
  static_assert(TileQueue::length > stages + ListQueue::length + 1 && queue_at % alignof(Tile) == 0);

  std::uint32_t base;

  /// Panel `index` of the left and of the right operand, for the block's step number `n`.
  __device__ __forceinline__ std::uint32_t left(unsigned n, int index) const {
    return base + n % stages * stage_bytes + index * panel_bytes;
  }
  __device__ __forceinline__ std::uint32_t right(unsigned n, int index) const {
    return left(n, tile_rows / panel + index);
  }

  __device__ __forceinline__ std::uint32_t staging(int warp) const {
    return base + staging_at + warp * staging_bytes;
  }
  __device__ __forceinline__ Ring<stages> ring() const { return {{base + ring_at}}; }
  __device__ __forceinline__ ListQueue lists() const { return {base + lists_at}; }
  __device__ __forceinline__ TileQueue queue() const { return {base + queue_at}; }
};

}  // namespace sheaf::cuda::gemm
