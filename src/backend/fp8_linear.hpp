#pragma once

#include <cstdint>

#include "backend/operation.hpp"

namespace sheaf {

struct LinearShape {
  Index inputs = 0;
  Index outputs = 0;
  Index rows = 0;       ///< upper bound for a call
  bool frozen = false;  ///< the weight does not train, and comes as codes

  bool operator==(const LinearShape&) const = default;
};

/// A layer's input: `x`, or the result of a prologue on it. In fp8 that step may be fused with the cast,
/// so that its result never exists in bf16.
struct LinearInput {
  enum class Step : std::uint8_t {
    none,
    rms_norm,      ///< x / rms(x) × (offset + weight)
    sigmoid_gate,  ///< x × σ(gate) × row_scales
    silu_gate,     ///< x × SiLU(gate) × row_scales
  };

  Matrix x;  ///< [rows, inputs]
  Step step = Step::none;
  Matrix gate;
  const float* row_scales = nullptr;  ///< optional
  const float* weight = nullptr;
  float offset = 0;
  float eps = 0;
};

/// All matrices are bf16.
struct LinearArgs {
  LinearInput input;
  Matrix weight;  ///< [outputs, inputs]
  Workspace workspace;
  void* codes = nullptr;  ///< from `Backend::hold_in_fp8`, in place of the weight's data
};

struct LinearGrads {
  Matrix y;                 ///< the input of `backward`
  Matrix x;                 ///< overwritten with dy · weight + addend
  Matrix addend;            ///< optional; may be `x`
  Matrix weight;            ///< fp32, or absent
  bool accumulate = false;  ///< add to the weight's gradient instead of overwriting it
};

/// The three GEMMs of a linear layer, with their operands rounded to fp8. No state outlasts a microbatch. A
/// value that is not finite in an operand makes NaN of at least the results that it is a term of.
class Fp8Linear : public Operation {
 public:
  bool runs_in_fp8() const override { return true; }

  /// y = input · weightᵀ + addend. The addend is optional. Without `y`, it only saves what `backward` needs.
  virtual void forward(const LinearArgs& args, const Matrix& y, const Matrix& addend) = 0;
  /// Takes the input and the weight from what `forward` saved; `args.input` may be empty. `grads.x` is the
  /// gradient of the step's result.
  virtual void backward(const LinearArgs& args, const LinearGrads& grads) = 0;
  /// Repeats the last `forward` call's GEMM without its casts, to measure the fp8 roofline.
  virtual void repeat_gemm(const LinearArgs& args, const Matrix& y) = 0;
};

}  // namespace sheaf
