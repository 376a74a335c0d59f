#include "cuda/gemm/cublas.hpp"

#include <cublasLt.h>

#include <array>
#include <map>
#include <optional>

#include "core/error.hpp"
#include "core/index_range.hpp"

namespace sheaf::cuda {
namespace {

constexpr std::size_t workspace_bytes = std::size_t{32} << 20;  // what cuBLAS asks for on Hopper

void check(cublasStatus_t status, const char* what) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLASLt, {}: {}", what, cublasLtGetStatusString(status));
}

struct Operand {
  void* data;
  cudaDataType type;
  Index rows;
  Index cols;
  Index stride;
  const void* scale = nullptr;

  std::uint32_t alignment() const {
    const auto address = reinterpret_cast<std::uintptr_t>(data) | 256U;
    return static_cast<std::uint32_t>(address & -address);
  }
};

Operand operand(const Matrix& m) {
  return {m.data, m.type == DType::f32 ? CUDA_R_32F : CUDA_R_16BF, m.rows, m.cols, m.stride};
}

Operand operand(const fp8::Codes& m) {
  const cudaDataType type = m.format == fp8::Format::e4m3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
  return {m.data, type, m.rows, m.cols, m.stride, m.scale != nullptr ? &m.scale->value : nullptr};
}

Operand operand(const mx::Codes& m) { return {m.data, CUDA_R_8F_E4M3, m.rows, m.cols, m.cols, m.scales}; }

/// A GEMM of any kind.
struct Call {
  std::array<Operand, 4> operands;  // b, a, the addend and out
  bool has_addend;
  bool transpose_a = false;
  bool transpose_b = true;
  bool fast_accumulation = false;
  bool scales_blocks = false;

  template <class AnyProduct>
  explicit Call(const AnyProduct& product)
      : operands{operand(product.b), operand(product.a),
                 operand(product.addend ? product.addend : product.out), operand(product.out)},
        has_addend(static_cast<bool>(product.addend)) {}

  const Operand& out() const { return operands[3]; }
  Index inner() const { return transpose_a ? operands[1].rows : operands[1].cols; }
};

/// Everything that the choice of an algorithm depends on.
using Key = std::array<Index, 25>;

Key key_of(const Call& call) {
  Key key{call.transpose_a, call.transpose_b, call.has_addend, call.fast_accumulation, call.scales_blocks};
  auto next = key.begin() + 5;
  for (const Operand& m : call.operands) {
    for (const Index field : {static_cast<Index>(m.type), m.rows, m.cols, m.stride, Index{m.alignment()}}) {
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

  Plan(cublasLtHandle_t handle, const Call& call) {
    check(cublasLtMatmulDescInit(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F), "describing a GEMM");
    set(CUBLASLT_MATMUL_DESC_TRANSA, call.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_TRANSB, call.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (call.fast_accumulation) set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, std::int8_t{1});
    if (call.scales_blocks) {
      for (const auto mode : {CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_DESC_B_SCALE_MODE})
        set(mode, std::int32_t{CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0});
    }
    set_scales(call);

    cublasLtMatmulPreferenceOpaque_t preference{};
    check(cublasLtMatmulPreferenceInit(&preference), "making a preference");
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value),
            "setting a preference");
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{workspace_bytes});
    // Split sums stay in fp32 and are added in a fixed order.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});

    constexpr std::array alignments{
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES};
    for (std::size_t i = 0; i < layouts.size(); ++i) {
      const Operand& m = call.operands[i];
      check(cublasLtMatrixLayoutInit(&layouts[i], m.type, m.cols, m.rows, m.stride), "describing a matrix");
      prefer(alignments[i], m.alignment());
    }

    cublasLtMatmulHeuristicResult_t result{};
    int found = 0;
    check(cublasLtMatmulAlgoGetHeuristic(handle, &operation, &layouts[0], &layouts[1], &layouts[2],
                                         &layouts[3], &preference, 1, &result, &found),
          "choosing an algorithm");
    if (found == 0) {
      fail("cuBLASLt has no algorithm for a {} × {} × {} GEMM", call.out().rows, call.out().cols,
           call.inner());
    }
    algorithm = result.algo;
  }

  template <class Value>
  void set(cublasLtMatmulDescAttributes_t attribute, Value value) {
    check(
        cublasLtMatmulDescSetAttribute(&operation, attribute, static_cast<const void*>(&value), sizeof value),
        "describing a GEMM");
  }

  void set_scales(const Call& call) {
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, call.operands[0].scale);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, call.operands[1].scale);
  }
};

/// cuBLASLt's fast kernels need every extent to be a multiple of 8, even where the strides are; others run
/// at a third of the speed. So an odd extent, such as a vocabulary of 50,257, becomes a thin GEMM and an
/// even one.
std::optional<std::array<Gemm, 2>> split_off_remainder(const Gemm& whole) {
  if (whole.a.type != DType::bf16) return std::nullopt;
  const auto cut = [](Matrix& m, bool by_rows, IndexRange range) {
    if (m) m = by_rows ? m.row_range(range.first, range.count) : m.col_range(range.first, range.count);
  };
  enum Axis : std::uint8_t { rows, cols, inner };
  for (const auto& [axis, extent] :
       {std::pair{rows, whole.out.rows}, {cols, whole.out.cols}, {inner, whole.inner()}}) {
    if (extent % 8 == 0 || extent < 64) continue;
    const auto part = [&, axis = axis](IndexRange range) {
      Gemm p = whole;
      if (axis != cols) cut(p.a, (axis == rows) != p.transpose_a, range);
      if (axis != rows) cut(p.b, (axis == inner) != p.transpose_b, range);
      if (axis != inner) cut(p.out, axis == rows, range);
      if (axis != inner) cut(p.addend, axis == rows, range);
      return p;
    };
    const Index even = extent - extent % 8;
    std::array parts{part({even, extent - even}), part({0, even})};
    if (axis == inner) parts[1].addend = whole.out;
    return parts;
  }
  return std::nullopt;
}

}  // namespace

struct Cublas::State {
  cudaStream_t stream = nullptr;
  Device::Block workspace;
  cublasLtHandle_t handle = nullptr;
  std::map<Key, Plan> plans;

  void run(const Call& call) {
    if (call.out().rows == 0 || call.out().cols == 0) return;
    Plan& plan = plans.try_emplace(key_of(call), handle, call).first->second;
    plan.set_scales(call);
    const auto& [b, a, addend, out] = call.operands;
    const float alpha = 1;
    const float beta = call.has_addend ? 1 : 0;
    check(cublasLtMatmul(handle, &plan.operation, &alpha, b.data, &plan.layouts[0], a.data, &plan.layouts[1],
                         &beta, addend.data, &plan.layouts[2], out.data, &plan.layouts[3], &plan.algorithm,
                         workspace.get(), workspace_bytes, stream),
          "multiplying");
  }
};

Cublas::Cublas(const Device& device, const Context& context) : state_(std::make_unique<State>()) {
  state_->stream = context.stream;
  state_->workspace = device.allocate("Cuda::product_workspace", workspace_bytes);
  check(cublasLtCreate(&state_->handle), "starting");
}

Cublas::~Cublas() { cublasLtDestroy(state_->handle); }

void Cublas::multiply(const Gemm& product) {
  if (const auto parts = split_off_remainder(product)) {
    for (const Gemm& part : *parts) multiply(part);
    return;
  }
  Call call(product);
  call.transpose_a = product.transpose_a;
  call.transpose_b = product.transpose_b;
  state_->run(call);
}

void Cublas::multiply(const fp8::Gemm& product) {
  Call call(product);
  call.fast_accumulation = product.accumulation == fp8::Accumulation::fast;
  state_->run(call);
}

void Cublas::multiply(const mx::Gemm& product) {
  Call call(product);
  call.scales_blocks = true;
  state_->run(call);
}

}  // namespace sheaf::cuda
