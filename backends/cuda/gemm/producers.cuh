#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "cuda/gemm/pipeline.cuh"

// The warps that feed the product kernel: one schedules, one loads panels, and two gather rows.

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

/// Takes tiles as late as it can, so that blocks finish together. No result depends on who takes which.
template <class Operands>
__device__ __forceinline__ void schedule_tiles(const Operands& operands, TileQueue queue, int* counter) {
  const int lane = lane_index();
  for (unsigned n = 0;; ++n) {
    const int index = __shfl_sync(all_lanes, lane == 0 ? atomicAdd(counter, 1) : 0, 0);
    const Tile tile = operands.tile(index, lane % Operands::cluster);
    if (lane < Operands::cluster) queue.send<Operands::cluster>(n, lane, tile);
    if (tile.steps == 0) return;
    queue.wanted().wait(n % 2);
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
          if (index < left_panels) load_box(pipeline.left(n, index), operands.left, at.x, at.y, at.z, full);
        }
      }
#pragma unroll
      for (int own = 0; own < own_panels; ++own) {
        const int index = rank * own_panels + own;
        const Corner at = operands.right_corner(tile, step, index);
        if constexpr (Operands::cluster == 1) {
          load_box(pipeline.right(n, index), operands.right, at.x, at.y, at.z, full);
        } else {
          broadcast_box<Operands::cluster>(pipeline.right(n, index), operands.right, at.x, at.y, at.z, full);
        }
      }
      if (rank == 0 && step == max(tile.steps - notice, 0)) pipeline.queue().wanted().arrive();
    }
  }
}

/// The rows that a lane copies: eight lanes share 16 rows of a panel.
struct RowList {
  static constexpr int size = 16;

  int row[size];

  /// A negative `first` gives rows of zeros.
  __device__ __forceinline__ void load(const std::int32_t* list, int first) {
    const auto* from = reinterpret_cast<const int4*>(list + first + lane_index() / 8 * size);
#pragma unroll
    for (int i = 0; i < size; i += 4) {
      const int4 four = first < 0 ? int4{-1, -1, -1, -1} : from[i / 4];
      row[i] = four.x, row[i + 1] = four.y, row[i + 2] = four.z, row[i + 3] = four.w;
    }
  }

  __device__ __forceinline__ void copy(std::uint32_t to, const GatheredRows& source, int first_col) const {
    const int piece = lane_index() % 8;
    const int col = first_col + piece * 8;
    const auto* from = reinterpret_cast<const char*>(source.data + col);
    const unsigned limit = col < source.cols ? 0x80000000U : 0U;  // one comparison tests row and column
    const std::uint32_t own = to + lane_index() / 8 * size * 128 + piece * 16;
#pragma unroll
    for (int i = 0; i < size; ++i) {
      asm volatile(
          "{ .reg .pred absent; setp.ge.u32 absent, %2, %3;"
          "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, absent; }" ::"r"((own ^ (i % 8 * 16)) +
                                                                               i * 128),
          "l"(from + Index{row[i]} * source.row_bytes), "r"(row[i]), "r"(limit)
          : "memory");
    }
  }
};

/// One warp fills panel `index` of the left operand. Its list runs along the tile's rows if the operand is
/// `k_major`, and along the sum otherwise.
template <class Operands>
__device__ __forceinline__ void gather_panel(const Operands& operands, Pipeline pipeline, int index) {
  constexpr bool along_sum = Operands::left_order == Order::k_minor;
  const GatheredRows& source = operands.left;
  unsigned n = 0;
  for (unsigned turn = 0;; ++turn) {
    const Tile tile = pipeline.queue().receive(turn);
    if (tile.steps == 0) break;
    const bool used = index * panel < tile.rows;
    const int outer = tile.row + index * panel;
    RowList rows;
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, ++n) {
      if (used && (along_sum || step == 0)) {
        const int first = along_sum ? tile.first + step * panel : outer;
        rows.load(source.list, first);
        if (along_sum && step + 1 < tile.steps) {
          asm volatile("prefetch.global.L1 [%0];" ::"l"(source.list + first + panel + lane_index() * 2));
        }
      }
      pipeline.ring().wait_empty(n);
      if (used) rows.copy(pipeline.left(n, index), source, along_sum ? outer : step * panel);
      asm volatile(
          "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(pipeline.ring().full(n).address)
          : "memory");
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace sheaf::cuda::gemm
