#include "cuda/experts/bias.cuh"
#include "cuda/experts/wide_rows.cuh"

// What the biases add to the backward pass. Both kernels take as long as reading the wide operand.

namespace sheaf::cuda::experts {
namespace {

constexpr int block_warps = 8;
constexpr int block_threads = block_warps * warp_size;

__device__ __forceinline__ float value_of(const Fragment& loaded, int i) {
  const float2 pair = unpack_bf16(loaded.word[i / 2]);
  return i % 2 == 0 ? pair.x : pair.y;
}

/// A block sums a panel's columns over all slots of one expert. The busiest experts start first.
__global__ __launch_bounds__(block_threads) void bias_grad_kernel(Schedule schedule, WideRows wide,
                                                                  BiasRows grad, bool accumulate) {
  constexpr int across = gemm::panel / lane_cols;
  constexpr int down = block_threads / across;
  __shared__ float parts[down][gemm::panel];
  const int cols = static_cast<int>(wide.values.cols);
  const int panels = gemm::count_of(cols, gemm::panel);
  const int task = static_cast<int>(blockIdx.x);
  const int thread = static_cast<int>(threadIdx.x);
  const SlotRange range = schedule.by_load[task / (panels * wide.halves)];
  const int half = task / panels % wide.halves;
  const int first_col = task % panels * gemm::panel;

  float sums[lane_cols] = {};
#pragma unroll 4
  for (int slot = range.first + thread / across; slot < range.first + range.slots; slot += down) {
    const Fragment loaded = wide.load(wide.row(half, slot), first_col + thread % across * lane_cols);
    const float weight = grad.weight(slot);
#pragma unroll
    for (int i = 0; i < lane_cols; ++i) sums[i] = fmaf(weight, value_of(loaded, i), sums[i]);
  }
#pragma unroll
  for (int i = 0; i < lane_cols; ++i) parts[thread / across][thread % across * lane_cols + i] = sums[i];
  __syncthreads();

  const int output = half * cols + first_col + thread;
  if (thread >= min(gemm::panel, cols - first_col) || !grad.covers(output)) return;
  float total = 0;
  for (const auto& part : parts) total += part[thread];
  float& out = grad.place(range.expert, output);
  out = total + (accumulate ? out : 0);
}

constexpr int warp_slots = 4;  ///< they share the loads of the bias
constexpr int block_slots = block_warps * warp_slots;

/// A row of blocks for each band.
__global__ __launch_bounds__(block_threads) void bias_dot_kernel(Schedule schedule, WideRows wide,
                                                                 BiasRows bias, float* dots) {
  if (static_cast<int>(blockIdx.x) >= schedule.totals->bands[0]) return;
  const SlotRange band = schedule.bands[0][blockIdx.x];
  const int first = band.first + static_cast<int>(blockIdx.y) * block_slots + warp_index() * warp_slots;
  if (first >= band.first + band.slots) return;
  const Bf16* rows[warp_slots];
#pragma unroll
  for (int r = 0; r < warp_slots; ++r) rows[r] = wide.row(0, first + r);
  float sums[warp_slots] = {};
  for (int col = lane_index() * lane_cols; col < wide.values.cols; col += warp_size * lane_cols) {
    Fragment loaded[warp_slots];
#pragma unroll
    for (int r = 0; r < warp_slots; ++r) loaded[r] = wide.load(rows[r], col);
#pragma unroll
    for (int i = 0; i < lane_cols; ++i) {
      const float value = bias.value(band.expert, col + i);
#pragma unroll
      for (int r = 0; r < warp_slots; ++r) sums[r] = fmaf(value, value_of(loaded[r], i), sums[r]);
    }
  }
#pragma unroll
  for (int r = 0; r < warp_slots; ++r) {
    const float total = lane_sum<warp_size>(sums[r]);
    if (lane_index() == 0) dots[first + r] = total;
  }
}

}  // namespace

void bias_grad(const Context& context, const Schedule& schedule, const Dispatch& dispatch, const Wide& wide,
               const Bias& grad, bool accumulate) {
  if (!grad.values) return;
  const WideRows rows(dispatch, wide);
  const Index blocks = schedule.experts * rows.halves * ceil_div(wide.values.cols, gemm::panel);
  bias_grad_kernel<<<static_cast<unsigned>(blocks), block_threads, 0, context.stream>>>(
      schedule, rows, BiasRows(grad), accumulate);
  check(cudaGetLastError(), "summing the gradient of the experts' biases");
}

void bias_dots(const Context& context, const Schedule& schedule, const Dispatch& dispatch, const Wide& wide,
               const Bias& bias, const Matrix& dots) {
  const dim3 grid(Schedule::most_bands(dots.cols, schedule.experts), gemm::tile_rows / block_slots);
  bias_dot_kernel<<<grid, block_threads, 0, context.stream>>>(schedule, WideRows(dispatch, wide),
                                                              BiasRows(bias), typed<float>(dots).data);
  check(cudaGetLastError(), "taking the experts' biases to the routing weights");
}

}  // namespace sheaf::cuda::experts
