#pragma once

#include "model/linear.hpp"

namespace sheaf {

/// out = addend + down · (SiLU(gate · x) ⊙ up · x × row_scales), over this tensor rank's part of the width.
class SwigluMlp {
 public:
  struct Buffers {
    Matrix gate_up;
    Matrix d_gate_up;
    Matrix d_activation;
    Linear::Buffers first;
    Linear::Buffers second;
  };

  SwigluMlp(const ModelContext& context, const std::string& prefix, Index width)
      : width_(context.tensor_range(width)),
        gate_up_(context, context.parameters.matrix()
                              .add_rows(prefix + "gate_proj.weight", {width, context.spec.hidden}, width_)
                              .add_rows(prefix + "up_proj.weight", {width, context.spec.hidden}, width_)),
        down_(context, declare_row_parallel(context, prefix + "down_proj", width, width_)) {}

  /// `row_scales` is optional.
  Buffers lay_out(const Microbatch& mb, Arenas& arenas, const LinearInput& input,
                  const float* row_scales = nullptr) const {
    const Index width = width_.count;
    const auto take = [&](Arena& arena, Index cols) {
      return arena.matrix(input.x.type, input.x.rows, cols);
    };
    const Matrix gate_up = take(arenas.saved, 2 * width);
    return {gate_up, take(arenas.scratch, 2 * width), take(arenas.scratch, width),
            gate_up_.lay_out(mb, arenas, input),
            down_.lay_out(mb, arenas,
                          {gate_up.col_range(width, width), LinearInput::Step::silu_gate,
                           gate_up.col_range(0, width), row_scales})};
  }

  void forward(const Buffers& b, const Matrix& out, const Matrix& addend) const {
    Linear::Buffers second = b.second;
    if (gate_up_.forward(b.first, b.gate_up, {}, swiglu(b, second.x.value))) second.input = {second.x.value};
    down_.forward(second, out, addend);
  }

  void backward(const Buffers& b, bool accumulate, const Matrix& d_out, const Matrix& dx,
                const Matrix& addend = {}, float* d_row_scales = nullptr) const {
    if (!down_.backward(b.second, accumulate, d_out, b.d_activation, {}, swiglu(b, b.d_gate_up, b.gate_up)))
      down_.gate_backward(b.second, b.d_activation, b.d_gate_up, d_row_scales);
    gate_up_.backward(b.first, accumulate, b.d_gate_up, dx, addend);
  }

 private:
  /// No GEMM takes the row scales. In fp8 the activations may exist as codes alone.
  static Activation swiglu(const Buffers& b, const Matrix& result, const Matrix& inputs = {}) {
    if (b.second.input.row_scales != nullptr || !result) return {};
    return {Activation::Kind::swiglu, result, inputs};
  }

  IndexRange width_;
  Linear gate_up_;
  Linear down_;
};

}  // namespace sheaf
