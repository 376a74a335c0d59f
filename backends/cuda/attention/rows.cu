#include <algorithm>

#include "cuda/attention/tiles.cuh"

// The plain passes over rows that go with the tensor-core kernels.

namespace sheaf::cuda::attention {
namespace {

constexpr int threads = 256;

/// A warp looks at four rows, so that a long run of unused ones is spread over the device.
constexpr int rows_per_warp = 4;

struct Matrices {
  TableRows entry[3];
};

__global__ void zero_unused_kernel(const __grid_constant__ Matrices matrices) {
  const PieceTable& table = matrices.entry[blockIdx.y].table;
  const Matrix& matrix = matrices.entry[blockIdx.y].matrix;
  const Index first = (Index{blockIdx.x} * (threads / warp_size) + warp_index()) * rows_per_warp;
  const Index own = first + lane_index();
  const bool unused = lane_index() < rows_per_warp && own < table.rows && table.piece_of_row[own] < 0;
  for (unsigned left = __ballot_sync(all_lanes, unused); left != 0; left &= left - 1) {
    auto* row = static_cast<uint4*>(matrix.data) + (first + __ffs(left) - 1) * (matrix.stride / 8);
    for (Index i = lane_index(); i < matrix.cols / 8; i += warp_size) row[i] = {};
  }
}

__device__ float dot(const uint4& a, const uint4& b) {
  const auto pair = [](std::uint32_t x, std::uint32_t y) {
    return unpack_bf16(x).x * unpack_bf16(y).x + unpack_bf16(x).y * unpack_bf16(y).y;
  };
  return (pair(a.x, b.x) + pair(a.y, b.y)) + (pair(a.z, b.z) + pair(a.w, b.w));
}

constexpr int lanes_per_row = 8;
constexpr int rows_at_once = threads / lanes_per_row;
constexpr int parts = block_rows / rows_at_once;

/// A thread block takes one head of a query block at a time, and a lane `parts` of its rows, whose loads
/// overlap. With short documents most of the schedule's slots are empty, so the grid does not follow them.
__global__ void statistics_kernel(Schedule schedule, MatrixOf<Bf16> out, MatrixOf<Bf16> dout,
                                  const float* lse, int heads, int head_size, TileStatistics* statistics,
                                  const float* sinks, MatrixOf<float> sink_grads) {
  const int items = schedule.round_begin[schedule.rounds] * heads;
  const int lane = threadIdx.x % lanes_per_row;
  for (int item = blockIdx.x; item < items; item += gridDim.x) {
    const int head = item % heads;
    const QueryBlock block = schedule.queries[item / heads];
    const auto row_of = [](int part) {
      return part * rows_at_once + static_cast<int>(threadIdx.x) / lanes_per_row;
    };
    // A row past the end reads the last one, since a branch would keep the loads apart.
    const auto source = [&](int part) { return Index{block.first_row + min(row_of(part), block.rows - 1)}; };

    // Lane `p` of a row's lanes writes part `p`.
    const float log2_lse = lse[source(lane % parts) * heads + head] * log2_e;
    float deltas[parts] = {};
    for (int col = head * head_size + lane * 8; col < (head + 1) * head_size; col += lanes_per_row * 8) {
      uint4 values[parts][2];
#pragma unroll
      for (int part = 0; part < parts; ++part) {
        values[part][0] = *reinterpret_cast<const uint4*>(out.row(source(part)) + col);
        values[part][1] = *reinterpret_cast<const uint4*>(dout.row(source(part)) + col);
      }
#pragma unroll
      for (int part = 0; part < parts; ++part) deltas[part] += dot(values[part][0], values[part][1]);
    }
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      const float delta = lane_sum<lanes_per_row>(deltas[part]);
      if (lane != part) continue;
      const int row = row_of(part);
      TileStatistics& tile = statistics[Index{item} * 2 + row / tile_rows];
      tile.log2_lse[row % tile_rows] = row < block.rows ? log2_lse : INFINITY;
      tile.delta[row % tile_rows] = row < block.rows ? delta : 0.0F;
      if (sinks != nullptr && row < block.rows)
        sink_grads(block.first_row + row, head) = -delta * fast_exp2(sinks[head] * log2_e - log2_lse);
    }
  }
}

}  // namespace

void zero_unused_rows(const Context& context, std::initializer_list<TableRows> matrices) {
  Matrices all;
  std::ranges::copy(matrices, all.entry);
  Index rows = 0;
  for (const TableRows& entry : matrices) rows = std::max(rows, entry.table.rows);
  const dim3 grid(ceil_div(rows, threads / warp_size * rows_per_warp), matrices.size());
  zero_unused_kernel<<<grid, threads, 0, context.stream>>>(all);
  check(cudaGetLastError(), "zeroing attention's unused rows");
}

void gather_statistics(const Call& call, const AttentionGrads& grads, const BackwardBuffers& buffers) {
  const auto heads = static_cast<int>(call.shape.query_heads);
  const auto blocks = static_cast<unsigned>(
      std::min(Index{call.schedule.query_slots} * heads, Index{32} * call.context.multiprocessors));
  statistics_kernel<<<blocks, threads, 0, call.context.stream>>>(
      call.schedule, typed<Bf16>(call.args.out), typed<Bf16>(grads.out), call.saved.lse, heads,
      static_cast<int>(call.shape.head_size), buffers.statistics, call.args.sinks, typed<float>(grads.sinks));
  check(cudaGetLastError(), "attention's row statistics");
}

}  // namespace sheaf::cuda::attention
