#pragma once

#include "backend/operation.hpp"

namespace sheaf {

struct LinearShape {
  Index inputs = 0;
  Index outputs = 0;
  Index rows = 0;  ///< upper bound for a call
};

/// All are bf16.
struct LinearArgs {
  Matrix x;       ///< [rows, inputs]
  Matrix weight;  ///< [outputs, inputs]
  Workspace workspace;
};

struct LinearGrads {
  Matrix y;                 ///< the input of `backward`
  Matrix x;                 ///< overwritten with dy · weight + addend
  Matrix addend;            ///< optional; may be `x`
  Matrix weight;            ///< fp32
  bool accumulate = false;  ///< add to the weight's gradient instead of overwriting it
};

/// The three products of a linear layer, with their factors rounded to fp8. No state outlasts a pass. A value
/// that is not finite in a factor makes the whole result NaN.
class Fp8Linear : public Operation {
 public:
  bool runs_in_fp8() const final { return true; }

  /// y = x · weightᵀ + addend. The addend is optional.
  virtual void forward(const LinearArgs& args, const Matrix& y, const Matrix& addend) = 0;
  /// Takes x and the weight from what `forward` saved.
  virtual void backward(const LinearArgs& args, const LinearGrads& grads) = 0;
  /// Only the product of the `forward` call just before, again: for measuring the hardware's rate.
  virtual void repeat_product(const LinearArgs& args, const Matrix& y) = 0;
};

}  // namespace sheaf
