#pragma once

#include <cmath>
#include <type_traits>

#include "cuda/attention/kernels.hpp"
#include "cuda/device/fast_exp.cuh"
#include "cuda/device/hopper_copy.cuh"
#include "cuda/device/hopper_map.hpp"

// What the three tensor-core kernels share. In each, one thread of the first warpgroup loads tiles by TMA
// (the producer), and two more warpgroups multiply them (the workers).

namespace sheaf::cuda::attention {

inline constexpr int block_threads = 3 * warpgroup_size;
inline constexpr int loader_registers = 24;
inline constexpr int worker_registers = 240;

/// Describes `matrix` as [row][head][column], so that columns past the head's end load as zeros.
inline CUtensorMap head_map(const Matrix& matrix, const PieceTable& table, Index head_size, int box_rows) {
  return tensor_map({.data = matrix.data,
                     .type = DType::bf16,
                     .extents = {head_size, matrix.cols / head_size, table.rows},
                     .strides = {head_size, matrix.stride},
                     .box = {64, 1, box_rows}});
}

/// Calls `function(width, instruction)` with compile-time constants.
template <class Function>
void with_variant(const Call& call, Function function) {
  const auto with_width = [&](auto instruction) {
    const int width = padded_head_size(call.shape.head_size);
    if (width == 64) return function(std::integral_constant<int, 64>{}, instruction);
    if (width == 128) return function(std::integral_constant<int, 128>{}, instruction);
    if (width == 192) return function(std::integral_constant<int, 192>{}, instruction);
    return function(std::integral_constant<int, 256>{}, instruction);
  };
  if (!call.context.has_wgmma())
    return with_width(std::integral_constant<Instruction, Instruction::mma_sync>{});
  return with_width(std::integral_constant<Instruction, Instruction::wgmma>{});
}

/// Calls `function(width, instruction, has_index)`, so that dense attention spends no register on an index.
template <class Function>
void with_index_variant(const Call& call, Function function) {
  with_variant(call, [&](auto width, auto instruction) {
    call.shape.index.heads > 0 ? function(width, instruction, std::true_type{})
                               : function(width, instruction, std::false_type{});
  });
}

/// One thread block stays on each multiprocessor.
template <class Parameters>
void launch(const Call& call, void (*kernel)(Parameters), int shared_bytes, const Parameters& parameters,
            const char* what) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes), what);
  kernel<<<call.context.multiprocessors, block_threads, shared_bytes, call.context.stream>>>(parameters);
  check(cudaGetLastError(), what);
}

/// Runs `init` and then `load` on one thread, and `work(worker)` on warpgroups 0 and 1 after the loader's.
template <class Init, class Load, class Work>
__device__ __forceinline__ void run_roles(Init init, Load load, Work work) {
  if (threadIdx.x == 0) {
    init();
    publish_barriers();
  }
  __syncthreads();
  const int worker = warp_index() / 4 - 1;
  if (worker < 0) {
    shrink_registers<loader_registers>();
    if (threadIdx.x == 0) load();
  } else {
    grow_registers<worker_registers>();
    work(worker);
  }
}

/// A vote on a condition that all lanes agree on. It lets the compiler keep addresses in uniform registers.
__device__ __forceinline__ bool uniformly(bool condition) { return __any_sync(all_lanes, condition) != 0; }

/// Masks a lane's scores in its upper or lower row. `hidden` gets columns that count from the lane's first.
template <int Cols, class Hidden>
__device__ __forceinline__ void hide_columns(Accumulator<Cols>& scores, int half, Hidden hidden) {
  asm volatile("");  // keeps the caller's branch, so that the many tiles without a mask skip all this
#pragma unroll
  for (int col = 0; col < Cols; col += 8) {
    if (hidden(col)) scores.value[col / 2 + 2 * half] = -INFINITY;
    if (hidden(col + 1)) scores.value[col / 2 + 2 * half + 1] = -INFINITY;
  }
}

/// The first of this warp's 16 rows among a warpgroup's 64.
__device__ __forceinline__ int warp_row() {
  return static_cast<int>(threadIdx.x % warpgroup_size / warp_size) * 16;
}

/// The row to which `Accumulator::value[i]` belongs.
__device__ __forceinline__ int tile_row(int i) { return warp_row() + Accumulator<16>::row(i); }

template <class Tile>
__device__ __forceinline__ void load_head(Tile tile, const CUtensorMap& map, int head, int row,
                                          Barrier full) {
#pragma unroll
  for (int col = 0; col < Tile::cols; col += 64) load_box(tile.address(0, col), map, col, head, row, full);
}

/// Swaps words within each four lanes: word `j` of lane `l` becomes word `l` of lane `j`.
__device__ __forceinline__ void transpose_quad(std::uint32_t (&word)[4]) {
#pragma unroll
  for (int step = 1; step <= 2; ++step) {
    const bool upper = (lane_index() & step) != 0;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if ((j & step) != 0) continue;
      const std::uint32_t other = __shfl_xor_sync(all_lanes, upper ? word[j] : word[j + step], step);
      word[j] = upper ? other : word[j];
      word[j + step] = upper ? word[j + step] : other;
    }
  }
}

/// One head's columns of a matrix.
struct HeadMatrix {
  Bf16* data;
  Index stride;
  int head_size;

  static HeadMatrix of(const Matrix& matrix, const AttentionShape& shape) {
    return {static_cast<Bf16*>(matrix.data), matrix.stride, static_cast<int>(shape.head_size)};
  }

  /// Writes the first `rows` rows of a warpgroup's sums. `scale` has a factor for each of a lane's two rows.
  template <int Width>
  __device__ __forceinline__ void store(int head, int first_row, int rows, const Accumulator<Width>& sum,
                                        float2 scale) const {
    const int lane_col = lane_index() % 4 * 8;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = tile_row(2 * half);
      const float factor = half == 0 ? scale.x : scale.y;
      Bf16* to = data + (first_row + row) * stride + head * head_size + lane_col;
      const int cols = row < rows ? head_size - lane_col : 0;
#pragma unroll
      for (int col = 0; col < Width; col += 32) {
        std::uint32_t word[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int i = col / 2 + 4 * j + 2 * half;
          word[j] = pack_bf16(sum.value[i] * factor, sum.value[i + 1] * factor);
        }
        transpose_quad(word);
        if (col < cols) *reinterpret_cast<uint4*>(to + col) = {word[0], word[1], word[2], word[3]};
      }
    }
  }
};

/// Where the dS of a query block and head starts, in the round that starts at pair `first_pair`.
__device__ __forceinline__ Index scores_offset(const QueryBlock& block, int head, int heads,
                                               Index first_pair) {
  return ((block.pairs_before - first_pair) * heads + head * blocks_in(block.keys)) * pair_bytes;
}

/// A stored tile of P or dS is 4 x 4 `Fragment`s with the keys as rows. This is the lane's place in one.
__device__ __forceinline__ int fragment_offset(int key_part, int query_part) {
  return ((query_part * 4 + key_part) * warp_size + lane_index()) * static_cast<int>(sizeof(Fragment));
}

/// One round's query blocks, each with every head.
struct QueryTasks {
  const QueryBlock* sorted;
  const std::int32_t* bounds;
  int heads;
  int group;  ///< query heads for each KV head

  static QueryTasks of(const Call& call, int round) {
    return {call.schedule.sorted_queries, call.schedule.round_begin + round,
            static_cast<int>(call.shape.query_heads),
            static_cast<int>(call.shape.query_heads / call.shape.kv_heads)};
  }

  /// Calls `visit(block, head)` for this thread block's share. The tasks get shorter, so dealing them in
  /// snake order evens out the load.
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    const int end = bounds[1] * heads;
    int task = bounds[0] * heads + static_cast<int>(blockIdx.x);
    if (task >= end) return;
    int step = static_cast<int>(2 * (gridDim.x - blockIdx.x)) - 1;
    QueryBlock next = sorted[task / heads];
    while (task < end) {
      const QueryBlock block = next;
      const int head = task % heads;
      task += step;
      step = static_cast<int>(2 * gridDim.x) - step;
      if (task < end) next = sorted[task / heads];
      visit(block, head);
    }
  }
};

}  // namespace sheaf::cuda::attention
