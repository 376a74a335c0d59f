#include "cuda/experts/grouped.hpp"
#include "cuda/gemm/launch.hpp"

namespace sheaf::cuda::experts {
namespace {

constexpr int block_threads = 256;

/// A warp for each slot.
__global__ void gather_kernel(Dispatch dispatch, MatrixOf<Bf16> from, MatrixOf<Bf16> to) {
  const Index slot = (Index{blockIdx.x} * block_threads + threadIdx.x) / warpSize;
  if (slot >= dispatch.first_slot[dispatch.experts]) return;
  const int row = dispatch.row_of_slot[slot];
  auto* target = reinterpret_cast<uint4*>(to.row(slot));
#pragma unroll 4
  for (Index i = threadIdx.x % warpSize; i < to.cols / 8; i += warpSize) {
    target[i] = row < 0 ? uint4{} : __ldg(reinterpret_cast<const uint4*>(from.row(row)) + i);
  }
}

/// A row of blocks for each expert.
__global__ void clear_idle_kernel(const std::int32_t* first_slot, MatrixOf<float> grad) {
  const unsigned expert = blockIdx.x;
  if (first_slot[expert + 1] > first_slot[expert]) return;
  const Index rows = grad.rows / gridDim.x;
  for (Index row = blockIdx.y; row < rows; row += gridDim.y) {
    for (Index col = threadIdx.x; col < grad.cols; col += block_threads) grad(expert * rows + row, col) = 0;
  }
}

void clear_idle(const Context& context, const std::int32_t* first_slot, Index experts, const Matrix& grad) {
  const dim3 blocks(static_cast<unsigned>(experts), 32);
  clear_idle_kernel<<<blocks, block_threads, 0, context.stream>>>(first_slot, typed<float>(grad));
  check(cudaGetLastError(), "clearing the gradients of idle experts");
}

using Multiply = void (*)(const Context&, const GroupedGemm&);

Multiply kernels_for([[maybe_unused]] int compute_capability) {
#ifdef SHEAF_GROUPED_SM90
  if (compute_capability == 90) return multiply_grouped_sm90;
#endif
#ifdef SHEAF_GROUPED_SM100
  if (compute_capability == 100) return multiply_grouped_sm100;
#endif
#ifdef SHEAF_GROUPED_SM103
  if (compute_capability == 103) return multiply_grouped_sm100;
#endif
  return nullptr;
}

}  // namespace

bool has_grouped_kernels(int compute_capability) { return kernels_for(compute_capability) != nullptr; }

void multiply_grouped(const Context& context, const GroupedGemm& grouped) {
  const Multiply multiply = kernels_for(context.cutlass_target);
  if (multiply == nullptr) throw Error("this build has no grouped GEMM for this GPU");
  const Gemm& product = grouped.product;
  for (const Matrix& matrix : {product.a, product.b, product.out}) {
    require_aligned(matrix, "a matrix of the experts' GEMMs");
  }
  if (product.transpose_a && !product.addend)
    clear_idle(context, grouped.first_slot, grouped.experts, product.out);
  multiply(context, grouped);
}

void multiply_grouped(const Context& context, const mx::Gemm& product, [[maybe_unused]] void* workspace) {
  require_aligned(product.out, "a result of the experts' GEMMs");
  if (product.kind == mx::Gemm::Kind::weight_grad && !product.addend)
    clear_idle(context, product.first_slot, product.experts, product.out);
#if defined(SHEAF_GROUPED_SM100) || defined(SHEAF_GROUPED_SM103)
  multiply_grouped_sm100(context, product, workspace);
#else
  throw Error("this build has no grouped GEMM in MXFP8");
#endif
}

void gather_slots(const Context& context, const Dispatch& dispatch, const Matrix& from, const Matrix& to) {
  require_aligned(from, "the rows that the experts gather");
  const int blocks = gemm::count_of(to.rows, block_threads / 32);
  if (blocks == 0) return;
  gather_kernel<<<blocks, block_threads, 0, context.stream>>>(dispatch, typed<Bf16>(from), typed<Bf16>(to));
  check(cudaGetLastError(), "gathering the experts' rows");
}

}  // namespace sheaf::cuda::experts
