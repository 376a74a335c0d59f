#include "cuda/linear/plan.hpp"
#include "cuda/operation.hpp"

namespace sheaf::cuda {
namespace fp8 {
namespace {

LinearShape shape_of(const LinearArgs& args, Index rows) {
  return {args.weight.cols, args.weight.rows, rows, args.codes != nullptr};
}

Operands operands_of(const LinearArgs& args, Index rows) {
  Arena saved(args.workspace.saved);
  Arena scratch(args.workspace.scratch);
  Operands operands(saved, scratch, shape_of(args, rows));
  if (args.codes != nullptr) operands.weight.plain = held(args.weight, args.codes);
  return operands;
}

class CudaLinear final : public CudaOperation<Fp8Linear, LinearShape> {
 public:
  using CudaOperation::CudaOperation;

  void forward(const LinearArgs& args, const Matrix& y, const Matrix& addend) override {
    const Operands operands = operands_of(args, args.input.x.rows);
    quantize_input(context_, args.input, operands.x, operands.row_scratch);
    if (!shape_.frozen) quantize(context_, args.weight, operands.weight);
    if (y) multiply(operands, y, addend);
  }

  void backward(const LinearArgs& args, const LinearGrads& grads) override {
    const Operands operands = operands_of(args, grads.y.rows);
    Arena scratch(args.workspace.scratch);
    const auto [dy, turned] = BackwardScratch(scratch, shape_of(args, grads.y.rows));
    quantize(context_, grads.y, {dy.plain, grads.weight ? dy.transposed : Codes()});
    if (grads.weight)
      cublas_.multiply(weight_grad(dy.transposed, operands.x.transposed, grads.weight, grads.accumulate));
    const Codes weight =
        shape_.frozen ? transpose(context_, operands.weight.plain, turned) : operands.weight.transposed;
    cublas_.multiply(Gemm{dy.plain, weight, grads.x, grads.addend});
  }

  void repeat_gemm(const LinearArgs& args, const Matrix& y) override {
    multiply(operands_of(args, y.rows), y, {});
  }

 private:
  void multiply(const Operands& operands, const Matrix& y, const Matrix& addend) {
    constexpr Index longest_fast_sum = 8192;
    const auto accumulation =
        operands.x.plain.cols <= longest_fast_sum ? Accumulation::fast : Accumulation::promoted;
    cublas_.multiply(Gemm{operands.x.plain, operands.weight.plain, y, addend, accumulation});
  }
};

}  // namespace
}  // namespace fp8

std::unique_ptr<Fp8Linear> make_operation(Runtime& runtime, const LinearShape& shape, const Plan& plan) {
  return std::make_unique<fp8::CudaLinear>(runtime, shape, plan);
}

}  // namespace sheaf::cuda
