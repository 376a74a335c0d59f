#include "cuda/product.hpp"

#include <cublasLt.h>

#include <array>
#include <map>

#include "core/error.hpp"

namespace sheaf::cuda {
namespace {

constexpr std::size_t workspace_bytes = std::size_t{32} << 20;  // what cuBLAS asks for on Hopper

void check(cublasStatus_t status, const char* what) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLASLt, {}: {}", what, cublasLtGetStatusString(status));
}

std::uint32_t alignment_of(const Matrix& matrix) {
  const auto address = reinterpret_cast<std::uintptr_t>(matrix.data) | 256U;
  return static_cast<std::uint32_t>(address & -address);
}

const Matrix& addend_or_out(const Product& product) { return product.addend ? product.addend : product.out; }

/// Everything that the choice of an algorithm depends on.
using Key = std::array<Index, 22>;

Key key_of(const Product& product) {
  Key key{product.transpose_a,
          product.transpose_b + 2 * static_cast<Index>(static_cast<bool>(product.addend))};
  auto next = key.begin() + 2;
  for (const Matrix& m : {product.a, product.b, addend_or_out(product), product.out}) {
    for (const Index field : {static_cast<Index>(m.type), m.rows, m.cols, m.stride, Index{alignment_of(m)}}) {
      *next++ = field;
    }
  }
  return key;
}

/// cuBLASLt is column-major and sees each of our matrices transposed, so it computes outᵀ = bᵀ · aᵀ.
struct Plan {
  cublasLtMatmulDescOpaque_t operation{};
  std::array<cublasLtMatrixLayoutOpaque_t, 4> layouts{};  // of b, a, the addend and out
  cublasLtMatmulAlgo_t algorithm{};

  Plan(cublasLtHandle_t handle, const Product& product) {
    check(cublasLtMatmulDescInit(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F), "describing a product");
    transpose(CUBLASLT_MATMUL_DESC_TRANSA, product.transpose_b);
    transpose(CUBLASLT_MATMUL_DESC_TRANSB, product.transpose_a);

    cublasLtMatmulPreferenceOpaque_t preference{};
    check(cublasLtMatmulPreferenceInit(&preference), "making a preference");
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value),
            "setting a preference");
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{workspace_bytes});
    // Split sums stay in fp32 and are added in a fixed order.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});

    const std::array matrices{product.b, product.a, addend_or_out(product), product.out};
    constexpr std::array alignments{
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES};
    for (std::size_t i = 0; i < matrices.size(); ++i) {
      const Matrix& m = matrices[i];
      check(cublasLtMatrixLayoutInit(&layouts[i], m.type == DType::f32 ? CUDA_R_32F : CUDA_R_16BF, m.cols,
                                     m.rows, m.stride),
            "describing a matrix");
      prefer(alignments[i], alignment_of(m));
    }

    cublasLtMatmulHeuristicResult_t result{};
    int found = 0;
    check(cublasLtMatmulAlgoGetHeuristic(handle, &operation, &layouts[0], &layouts[1], &layouts[2],
                                         &layouts[3], &preference, 1, &result, &found),
          "choosing an algorithm");
    if (found == 0) {
      fail("cuBLASLt has no algorithm for a {} × {} × {} product", product.out.rows, product.out.cols,
           product.inner());
    }
    algorithm = result.algo;
  }

  void transpose(cublasLtMatmulDescAttributes_t attribute, bool transposed) {
    const cublasOperation_t value = transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
    check(cublasLtMatmulDescSetAttribute(&operation, attribute, &value, sizeof value),
          "describing a product");
  }
};

}  // namespace

struct Products::State {
  cudaStream_t stream = nullptr;
  Device::Block workspace;
  cublasLtHandle_t handle = nullptr;
  std::map<Key, Plan> plans;
};

Products::Products(const Device& device, const Context& context) : state_(std::make_unique<State>()) {
  state_->stream = context.stream;
  state_->workspace = device.allocate("Cuda::product_workspace", workspace_bytes);
  check(cublasLtCreate(&state_->handle), "starting");
}

Products::~Products() { cublasLtDestroy(state_->handle); }

void Products::multiply(const Product& product) {
  if (product.out.rows == 0 || product.out.cols == 0) return;
  Plan& plan = state_->plans.try_emplace(key_of(product), state_->handle, product).first->second;
  const float alpha = 1;
  const float beta = product.addend ? 1 : 0;
  check(cublasLtMatmul(state_->handle, &plan.operation, &alpha, product.b.data, &plan.layouts[0],
                       product.a.data, &plan.layouts[1], &beta, addend_or_out(product).data, &plan.layouts[2],
                       product.out.data, &plan.layouts[3], &plan.algorithm, state_->workspace.get(),
                       workspace_bytes, state_->stream),
        "multiplying");
}

}  // namespace sheaf::cuda
