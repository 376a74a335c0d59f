#include "cuda/experts/adapter.cuh"
#include "cuda/experts/wide_rows.cuh"

// An adapter's GEMMs with the rank as their columns. Reading the wide operand is all their cost, so lanes
// load it straight into fragments, 16 bytes at a time, and the thin one follows whatever order that gives.

namespace sheaf::cuda::experts {
namespace {

/// Of an 8 x 8 block across the warp.
__device__ __forceinline__ std::uint32_t transposed(std::uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// A block for each band of slots and `Groups` groups of ranks.
template <int Groups>
__global__ __launch_bounds__(gemm::consumer_warps* warp_size) void reduce_kernel(
    Schedule schedule, WideRows wide, MatrixOf<Bf16> factor, float scale, MatrixOf<Bf16> thin) {
  if (static_cast<int>(blockIdx.x) >= schedule.totals->bands[0]) return;
  const SlotRange band = schedule.bands[0][blockIdx.x];
  if (warp_index() * gemm::warp_rows >= band.slots) return;
  const int down = lane_index() / 4;
  const int slot = band.first + warp_index() * gemm::warp_rows + down;
  const int first_rank = static_cast<int>(blockIdx.y) * Groups * rank_group;
  const int cols = static_cast<int>(wide.values.cols);
  float sums[Groups][4] = {};
  for (int half = 0; half < wide.halves; ++half) {
    const Bf16* const rows[2] = {wide.row(half, slot), wide.row(half, slot + 8)};
    const Index factor_row = Index{band.expert * wide.halves + half} * cols;
#pragma unroll 4
    for (int first = 0; first < cols; first += 4 * lane_cols) {
      const int col = first + lane_index() % 4 * lane_cols;
      const Fragment upper = wide.load(rows[0], col);
      const Fragment lower = wide.load(rows[1], col);
      const int k = first + down / 2 * lane_cols + down % 2;
#pragma unroll
      for (int group = 0; group < Groups; ++group) {
        const auto right = [&](int word) {
          return transposed(
              load_ranks(factor, factor_row + k + 2 * word, first_rank + group * rank_group, k < cols));
        };
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          mma(sums[group], {{upper.word[i], lower.word[i], upper.word[i + 1], lower.word[i + 1]}}, right(i),
              right(i + 1));
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * Groups; ++i) {
    const int rank = first_rank + i / 2 * rank_group + lane_index() % 4 * 2;
    const float* const pair = sums[i / 2] + i % 2 * 2;
    if (rank < thin.cols)
      *reinterpret_cast<std::uint32_t*>(&thin(slot + i % 2 * 8, rank)) =
          pack_bf16(scale * pair[0], scale * pair[1]);
  }
}

constexpr int grad_warps = 4;
constexpr int grad_cols = 8 * lane_cols;  ///< of one warp

/// A warp sums some columns over all slots of one expert. The busiest experts start first.
template <int Groups>
__global__ __launch_bounds__(grad_warps* warp_size) void factor_grad_kernel(Schedule schedule, WideRows wide,
                                                                            MatrixOf<Bf16> thin,
                                                                            MatrixOf<float> grad,
                                                                            bool accumulate) {
  const int cols = static_cast<int>(wide.values.cols);
  const int across = gemm::count_of(cols, grad_cols);
  const int task = static_cast<int>(blockIdx.x) * grad_warps + warp_index();
  if (task / (across * wide.halves) >= schedule.experts) return;
  const SlotRange range = schedule.by_load[task / (across * wide.halves)];
  const int half = task / across % wide.halves;
  const int down = lane_index() / 4;
  const int pair = lane_index() % 4 * 2;
  const int col = task % across * grad_cols + down * lane_cols;
  const int first_rank = static_cast<int>(blockIdx.y) * Groups * rank_group;
  float sums[Groups][4][4] = {};
  for (int first = range.first; first < range.first + range.slots; first += panel) {
    Fragment rows[panel / 16][4];
#pragma unroll
    for (int i = 0; i < panel / 4; ++i)
      rows[i / 4][i % 4] = wide.load(wide.row(half, first + i / 2 * 8 + pair + i % 2), col);
#pragma unroll
    for (int step = 0; step < panel / 16; ++step) {
#pragma unroll
      for (int group = 0; group < Groups; ++group) {
        const auto right = [&](int row) {
          return transposed(load_ranks(thin, first + step * 16 + row, first_rank + group * rank_group));
        };
        const std::uint32_t upper = right(down);
        const std::uint32_t lower = right(down + 8);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const auto join = [&](int row, unsigned bytes) {
            return __byte_perm(rows[step][row].word[i], rows[step][row + 1].word[i], bytes);
          };
          mma(sums[group][i], {{join(0, 0x5410), join(0, 0x7632), join(2, 0x5410), join(2, 0x7632)}}, upper,
              lower);
        }
      }
    }
  }
  if (col >= cols) return;
  const Index first_row = Index{range.expert * wide.halves + half} * cols + col;
#pragma unroll
  for (int i = 0; i < 16 * Groups; ++i) {
    const int rank = first_rank + i / 16 * rank_group + pair + i % 2;
    if (rank >= grad.cols) continue;
    float& out = grad(first_row + i % 16 / 2, rank);
    out = sums[i / 16][i / 4 % 4][i % 4] + (accumulate ? out : 0);
  }
}

int groups_for(Index rank) { return rank <= rank_group ? 1 : 2; }

dim3 grid_for(Index blocks, Index rank) {
  return dim3(blocks, gemm::count_of(rank, groups_for(rank) * rank_group));
}

}  // namespace

void reduce(const Context& context, const Schedule& schedule, const Dispatch& dispatch, const Wide& wide,
            const Matrix& factor, float scale, const Matrix& thin) {
  const auto kernel = groups_for(thin.cols) == 1 ? reduce_kernel<1> : reduce_kernel<2>;
  kernel<<<grid_for(Schedule::most_bands(thin.rows, schedule.experts), thin.cols),
           gemm::consumer_warps * warp_size, 0, context.stream>>>(
      schedule, WideRows(dispatch, wide), typed<Bf16>(factor), scale, typed<Bf16>(thin));
  check(cudaGetLastError(), "reducing to an adapter's rank");
}

void factor_grad(const Context& context, const Schedule& schedule, const Dispatch& dispatch, const Wide& wide,
                 const Matrix& thin, const Matrix& grad, bool accumulate) {
  const WideRows rows(dispatch, wide);
  const Index tasks = schedule.experts * rows.halves * ceil_div(wide.values.cols, grad_cols);
  const auto kernel = groups_for(thin.cols) == 1 ? factor_grad_kernel<1> : factor_grad_kernel<2>;
  kernel<<<grid_for(ceil_div(tasks, grad_warps), thin.cols), grad_warps * warp_size, 0, context.stream>>>(
      schedule, rows, typed<Bf16>(thin), typed<float>(grad), accumulate);
  check(cudaGetLastError(), "summing an adapter's gradient");
}

}  // namespace sheaf::cuda::experts
