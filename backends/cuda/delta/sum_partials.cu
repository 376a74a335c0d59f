// Adds up the blocks' shares of the four parameters' gradients, in an order that depends on sizes alone.

#include "cuda/delta/launch.cuh"

namespace sheaf::cuda::delta {
namespace {

constexpr int threads = 256;
constexpr int terms_per_thread = 16;

struct Sum {
  Partials partials;
  float* to;
  int columns = threads;  ///< for each block; its other threads share a column's terms
  int first_block = 0;
};

struct Sums {
  Sum sums[4];
  bool accumulate;
};

__global__ void __launch_bounds__(threads) sum_partials_kernel(const __grid_constant__ Sums all) {
  const int block = static_cast<int>(blockIdx.x);
  const int thread = static_cast<int>(threadIdx.x);
  Sum sum = all.sums[0];
#pragma unroll
  for (const Sum& other : all.sums) {
    if (block >= other.first_block) sum = other;
  }
  const Partials& partials = sum.partials;
  const int col = (block - sum.first_block) * sum.columns + thread % sum.columns;
  float total = 0.0F;
  if (col < partials.width) {
#pragma unroll 8
    for (int i = thread / sum.columns; i < partials.count; i += threads / sum.columns) {
      total += partials.values[Index{i} * partials.width + col];
    }
  }
  __shared__ float totals[threads];
  for (int half = threads / 2; half >= sum.columns; half /= 2) {
    if (thread >= half && thread < 2 * half) totals[thread] = total;
    __syncthreads();
    if (thread < half) total += totals[thread + half];
  }
  if (thread < sum.columns && col < partials.width)
    sum.to[col] = all.accumulate ? sum.to[col] + total : total;
}

}  // namespace

void sum_partials(const Context& context, const Scratch& scratch, const DeltaGrads& grads) {
  Sums all{{{scratch.a_log, grads.parameters.a_log},
            {scratch.dt_bias, grads.parameters.dt_bias},
            {scratch.norm, grads.parameters.norm},
            {scratch.conv, grads.parameters.conv}},
           grads.accumulate};
  int blocks = 0;
  for (Sum& sum : all.sums) {
    while (sum.columns > 1 && sum.partials.count > threads / sum.columns * terms_per_thread) sum.columns /= 2;
    sum.first_block = blocks;
    blocks += static_cast<int>(ceil_div(sum.partials.width, sum.columns));
  }
  launch(sum_partials_kernel, context, {blocks, threads}, all, "Sheaf::Delta::sum_partials");
}

}  // namespace sheaf::cuda::delta
