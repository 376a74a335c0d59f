#include "hip/blas.hpp"

#include "core/error.hpp"

namespace sheaf::hip {
namespace {

constexpr std::uint64_t workspace_bytes = std::uint64_t{128} << 20;

void check(hipblasStatus_t status, const char* what) {
  if (status != HIPBLAS_STATUS_SUCCESS) fail("hipBLASLt, {}: status {}", what, static_cast<int>(status));
}

}  // namespace

Blas::Blas(const Device& device, hipStream_t stream)
    : stream_(stream), workspace_(device.allocate("Hip::product_workspace", workspace_bytes)) {
  check(hipblasLtCreate(&handle_), "starting");
}

Blas::~Blas() {
  for (const auto& [key, plan] : plans_) {
    for (const hipblasLtMatrixLayout_t layout : plan.layouts) hipblasLtMatrixLayoutDestroy(layout);
    hipblasLtMatmulDescDestroy(plan.operation);
  }
  hipblasLtDestroy(handle_);
}

/// The library is column-major and sees each of our matrices transposed, so it computes outᵀ = bᵀ · aᵀ.
void Blas::make_plan(const Gemm& product, const Operands& operands, Plan& plan) const {
  check(hipblasLtMatmulDescCreate(&plan.operation, HIPBLAS_COMPUTE_32F, HIP_R_32F), "describing a GEMM");
  for (const auto& [attribute, is_transposed] : {std::pair{HIPBLASLT_MATMUL_DESC_TRANSA, product.transpose_b},
                                                 {HIPBLASLT_MATMUL_DESC_TRANSB, product.transpose_a}}) {
    const hipblasOperation_t form = is_transposed ? HIPBLAS_OP_T : HIPBLAS_OP_N;
    check(hipblasLtMatmulDescSetAttribute(plan.operation, attribute, &form, sizeof form),
          "describing a GEMM");
  }
  auto& layouts = plan.layouts;
  for (std::size_t i = 0; const Matrix& m : operands) {
    check(hipblasLtMatrixLayoutCreate(&layouts.at(i++), m.type == DType::f32 ? HIP_R_32F : HIP_R_16BF, m.cols,
                                      m.rows, m.stride),
          "describing a matrix");
  }
  hipblasLtMatmulPreference_t preference = nullptr;
  check(hipblasLtMatmulPreferenceCreate(&preference), "making a preference");
  check(hipblasLtMatmulPreferenceSetAttribute(preference, HIPBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                              &workspace_bytes, sizeof workspace_bytes),
        "setting a preference");
  hipblasLtMatmulHeuristicResult_t result{};
  int found = 0;
  const hipblasStatus_t status =
      hipblasLtMatmulAlgoGetHeuristic(handle_, plan.operation, layouts[0], layouts[1], layouts[2], layouts[3],
                                      preference, 1, &result, &found);
  hipblasLtMatmulPreferenceDestroy(preference);
  if (status == HIPBLAS_STATUS_SUCCESS && found > 0) plan.algorithm = result.algo;
}

bool Blas::multiply(const Gemm& product) {
  if (product.out.rows == 0 || product.out.cols == 0 || product.inner() == 0) return false;
  const Operands operands{product.b, product.a, product.addend ? product.addend : product.out, product.out};
  decltype(plans_)::key_type key{product.transpose_a, product.transpose_b};
  for (auto next = key.begin() + 2; const Matrix& m : operands) {
    for (const Index field : {static_cast<Index>(m.type), m.rows, m.cols, m.stride}) *next++ = field;
  }
  const auto [entry, is_new] = plans_.try_emplace(key);
  Plan& plan = entry->second;
  if (is_new) make_plan(product, operands, plan);
  if (!plan.algorithm) return false;
  const auto& [b, a, addend, out] = operands;
  const float alpha = 1;
  const float beta = product.addend ? 1 : 0;
  check(hipblasLtMatmul(handle_, plan.operation, &alpha, b.data, plan.layouts[0], a.data, plan.layouts[1],
                        &beta, addend.data, plan.layouts[2], out.data, plan.layouts[3], &*plan.algorithm,
                        workspace_.get(), workspace_bytes, stream_),
        "multiplying");
  return true;
}

}  // namespace sheaf::hip
