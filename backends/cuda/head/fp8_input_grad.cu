#include "cuda/gemm/dense.cuh"
#include "cuda/gemm/store_sums.cuh"
#include "cuda/head/fp8_kernels.hpp"
#include "cuda/quant/convert.cuh"

namespace sheaf::cuda::fp8::head {
namespace {

/// The exponentials times the weight, each span times its share.
struct SpanOperands : gemm::DenseOperands<Order::k_major, Order::k_major, gemm::OperandTypes::e4m3> {
  static constexpr bool promotes = true;
  static constexpr int span_steps = span / (2 * gemm::panel);
  static constexpr Index band_rows = 2048;

  const float* shares;

  explicit SpanOperands(const Chunk& chunk)
      : DenseOperands(chunk.exps.pairs(), chunk.weight.transposed.pairs(), band_rows), shares(chunk.shares) {}

  __device__ __forceinline__ float row_scale(int row, int step) const {
    constexpr int lead = 8;  // steps that a share gets to reach the cache
    const auto at = [&](int any) {
      return shares + min(any, steps - 1) / span_steps * rows + min(row, rows - 1);
    };
    prefetch_to_l2(at(step + lead));
    return __ldg(at(step));
  }
};

constexpr int threads = 128;

/// A block for each row. The target's weights are the rounded ones, like all others, so that what all tokens
/// have in common cancels.
__global__ void finish_input_grad_kernel(Chunk chunk, MatrixOf<float> sums, MatrixOf<Bf16> d_x) {
  const Index row = blockIdx.x;
  const int target = chunk.targets[row];
  const Codes& weight = chunk.weight.plain;
  const float factor = chunk.factors[row] * largest(Format::e5m2) * weight.scale->value;
  for (Index col = threadIdx.x * 4; col < d_x.cols; col += threads * 4) {
    uint2 result{};
    if (target >= 0) {
      const auto sum = reinterpret_cast<const float4&>(sums(row, col));
      const auto own = static_cast<float4>(
          *reinterpret_cast<const __nv_fp8x4_e4m3*>(weight.data + target * weight.stride + col));
      result = {pack_bf16(factor * (sum.x - own.x), factor * (sum.y - own.y)),
                pack_bf16(factor * (sum.z - own.z), factor * (sum.w - own.w))};
    }
    reinterpret_cast<uint2&>(d_x(row, col)) = result;
  }
}

}  // namespace

void sum_spans(const gemm::Launch& launch, const Chunk& chunk) {
  gemm::launch_gemm(launch, SpanOperands(chunk), gemm::StoreSums<false>(chunk.x_sums, 1, false));
}

void finish_input_grad(const Context& context, const Chunk& chunk, const Matrix& d_x) {
  finish_input_grad_kernel<<<d_x.rows, threads, 0, context.stream>>>(chunk, typed<float>(chunk.x_sums),
                                                                     typed<Bf16>(d_x));
  check(cudaGetLastError(), "launching the fp8 head's input gradient");
}

}  // namespace sheaf::cuda::fp8::head
