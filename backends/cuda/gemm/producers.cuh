#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "cuda/gemm/mma.cuh"
#include "cuda/gemm/pipeline.cuh"

// The warps that feed the GEMM kernel: one schedules tiles, one loads panels, and two gather rows.

namespace sheaf::cuda::gemm {

/// A left operand whose rows are picked from a matrix by a list, in which -1 stands for a row of zeros.
struct GatheredRows {
  const Bf16* data;
  const std::int32_t* list;
  int cols;
  int row_bytes;
};

inline GatheredRows gathered_rows(const Matrix& matrix, const std::int32_t* list) {
  return {static_cast<const Bf16*>(matrix.data), list, static_cast<int>(matrix.cols),
          static_cast<int>(matrix.stride * size_of(matrix.type))};
}

/// Whether the list of gathered rows runs along the sum, and not down the tile.
template <class Operands>
inline constexpr bool gathers_along_sum = Operands::left_order == Order::k_minor;

/// The steps that one list serves.
template <class Operands>
inline constexpr int list_steps = turns_left<Operands> ? 1 : 2;

/// Passes a tile's lists on through shared memory, some steps early. A load by the warps that gather would
/// queue behind their copies. `n` counts the lists.
template <class Operands>
__device__ __forceinline__ void send_lists(const Operands& operands, const Tile& tile, ListQueue lists,
                                           unsigned& n) {
  constexpr bool along_sum = gathers_along_sum<Operands>;
  const int first = along_sum ? tile.first : tile.row;
  const int count = along_sum ? tile.end - first : tile.rows;
  const auto load = [&](int step) {
    const int own = lane_index() * 4 + step * (ListQueue::rows / list_steps<Operands>);
    return own < count ? *reinterpret_cast<const int4*>(operands.left.list + first + own)
                       : int4{-1, -1, -1, -1};
  };
  int4 next = load(0);
#pragma unroll 1
  for (int step = 0; step < tile.steps; step += list_steps<Operands>, ++n) {
    const int4 rows = next;
    if (along_sum) next = load(step + list_steps<Operands>);
    lists.ring().wait_empty(n);
    shared_at<int4>(lists.list(n) + lane_index() * sizeof(int4)) = rows;
    lists.ring().full(n).arrive();  // by every lane: racecheck does not see that one can speak for the warp
    __syncwarp();
  }
}

/// Takes tiles as late as it can, so that blocks finish together. No result depends on who takes which.
template <class Operands>
__device__ __forceinline__ void schedule_tiles(const Operands& operands, Pipeline pipeline, int* counter,
                                               int rank) {
  const TileQueue queue = pipeline.queue();
  const int lane = lane_index();
  unsigned lists = 0;
  for (unsigned n = 0;; ++n) {
    if (rank == 0) {
      const int index = __shfl_sync(all_lanes, lane == 0 ? atomicAdd(counter, 1) : 0, 0);
      if (lane < Operands::cluster) queue.send<Operands::cluster>(n, lane, operands.tile(index, lane));
      __syncwarp();
    }
    const Tile tile = queue.receive(n);
    if (tile.steps == 0) return;
    if constexpr (Operands::gathers) {
      send_lists(operands, tile, pipeline.lists(), lists);
    } else {
      if (rank != 0) return;
      queue.wanted().wait(n % 2);
    }
  }
}

template <class Operands>
__device__ __forceinline__ const CUtensorMap& map_of(const Operands& operands, bool is_left, int step) {
  if constexpr (requires { operands.left_map(step); }) {
    return is_left ? operands.left_map(step) : operands.right_map(step);
  } else if constexpr (Operands::gathers) {
    return operands.right;
  } else {
    return is_left ? operands.left : operands.right;
  }
}

/// By one thread. The blocks of a cluster have the same right operand, and each loads a part for all.
template <class Operands>
__device__ __forceinline__ void load_panels(const Operands& operands, Pipeline pipeline, int rank) {
  constexpr int own_panels = tile_cols / panel / Operands::cluster;
  constexpr int notice = 3;  // steps that the scheduler gets to find the next tile
  unsigned n = 0;
  for (unsigned turn = 0;; ++turn) {
    const Tile tile = pipeline.queue().receive(turn);
    if (tile.steps == 0) return;
    const int left_panels = Operands::gathers ? 0 : (tile.rows > 0) + (tile.rows > panel);
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, ++n) {
      pipeline.ring().wait_empty(n);
      const Barrier full = pipeline.ring().full(n);
      full.arrive_expecting((left_panels + tile_cols / panel) * panel_bytes);
      if constexpr (!Operands::gathers) {
#pragma unroll
        for (int index = 0; index < tile_rows / panel; ++index) {
          const Corner at = operands.left_corner(tile, step, index);
          if (index < left_panels)
            load_box(pipeline.left(n, index), map_of(operands, true, step), at.x, at.y, at.z, full);
        }
      }
#pragma unroll
      for (int own = 0; own < own_panels; ++own) {
        const int index = rank * own_panels + own;
        const Corner at = operands.right_corner(tile, step, index);
        if constexpr (Operands::cluster == 1) {
          load_box(pipeline.right(n, index), map_of(operands, false, step), at.x, at.y, at.z, full);
        } else {
          broadcast_box<Operands::cluster>(pipeline.right(n, index), map_of(operands, false, step), at.x,
                                           at.y, at.z, full);
        }
      }
      if (!Operands::gathers && rank == 0 && step == max(tile.steps - notice, 0))
        pipeline.queue().wanted().arrive();
    }
  }
}

/// Eight lanes share 16 rows of a panel, and each copies 16 bytes of them.
struct alignas(16) LaneRows {
  int row[16];
};

/// Starts to fill a panel from column `first_col` on.
__device__ __forceinline__ void copy_rows(std::uint32_t to, const GatheredRows& source, const LaneRows& rows,
                                          int first_col) {
  const int piece = lane_index() % 8;
  const int col = first_col + piece * 8;
  const auto* from = reinterpret_cast<const char*>(source.data + col);
  const unsigned limit = col < source.cols ? 0x80000000U : 0U;  // one comparison tests row and column
  const std::uint32_t own = to + lane_index() / 8 * 16 * 128 + piece * 16;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int row = rows.row[i];
    asm volatile(
        "{ .reg .pred absent; setp.ge.u32 absent, %2, %3;"
        "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, absent; }" ::"r"((own ^ (i % 8 * 16)) + i * 128),
        "l"(from + Index{row} * source.row_bytes), "r"(row), "r"(limit)
        : "memory");
  }
}

/// One warp fills panel `index` of the left operand.
template <class Operands>
__device__ __forceinline__ void gather_panel(const Operands& operands, Pipeline pipeline, int index) {
  constexpr bool along_sum = gathers_along_sum<Operands>;
  // Whether the two warps have the same rows, and other columns.
  constexpr bool side_by_side = along_sum && !turns_left<Operands>;
  const ListQueue lists = pipeline.lists();
  unsigned n = 0;
  unsigned list = 0;
  for (unsigned turn = 0;; ++turn) {
    __syncwarp();
    const Tile tile = pipeline.queue().receive(turn);
    if (tile.steps == 0) break;
    const bool used = (turns_left<Operands> ? 0 : index * panel) < tile.rows;
    const int own_col = side_by_side ? tile.row + index * panel : tile.row / 2;
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, ++n) {
      const int half = step % list_steps<Operands>;
      if (half == 0) lists.ring().wait_full(list);
      const auto rows = shared_at<LaneRows>(
          lists.list(list) + ((side_by_side ? half : index) * 4 + lane_index() / 8) * sizeof(LaneRows));
      if (half + 1 == list_steps<Operands> || step + 1 == tile.steps) lists.ring().release_by_lane(list++);
      __syncwarp();
      pipeline.ring().wait_empty(n);
      if (used) copy_rows(pipeline.left(n, index), operands.left, rows, along_sum ? own_col : step * panel);
      // Arrives once the copies have landed, so this warp never waits for them.
      asm volatile(
          "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(pipeline.ring().full(n).address)
          : "memory");
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace sheaf::cuda::gemm
