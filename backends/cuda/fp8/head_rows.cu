#include "cuda/fp8/head.hpp"

namespace sheaf::cuda::fp8 {
namespace {

constexpr int threads = 128;

__global__ void scale_powers_kernel(head::Chunk chunk, RowScaling scaling) {
  const Index row = Index{blockIdx.x} * threads + threadIdx.x;
  if (row >= chunk.x.rows) return;
  const int target = chunk.targets[row];
  const float others = chunk.others[row];
  const float sum = others + expf(chunk.target_logits[row] - chunk.references[row]);
  // The second case is a prediction that is certain to within fp32's range. A NaN must pass.
  const bool silent = target < 0 || others < 0x1p-100F * fminf(sum, 1);
  scaling.to_codes[row] = silent ? 0 : largest(Format::e5m2) / others;
  scaling.factors[row] = silent ? 0 : *scaling.scale * (others / sum) / largest(Format::e5m2);
  if (target >= 0) static_cast<Bf16*>(chunk.powers.data)[row * chunk.powers.stride + target] = Bf16(-others);
}

}  // namespace

void scale_powers(const Context& context, const head::Chunk& chunk, const RowScaling& scaling) {
  scale_powers_kernel<<<gemm::count_of(chunk.x.rows, threads), threads, 0, context.stream>>>(chunk, scaling);
  check(cudaGetLastError(), "launching a kernel of the head");
}

}  // namespace sheaf::cuda::fp8
