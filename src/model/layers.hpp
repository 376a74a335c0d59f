#pragma once

#include "kernels/norm.hpp"
#include "model/block.hpp"

// The small layers that blocks are made of.

namespace sheaf {

class Linear {
 public:
  Linear(const ModelContext& context, const Parameter& weight) : backend_(context.backend), weight_(weight) {}

  Index outputs() const { return weight_.rows; }

  /// y = x · weightᵀ + addend, with the weight's rows from `first_output` on.
  void forward(const Pass& pass, const Matrix& x, const Matrix& y, const Matrix& addend = {},
               Index first_output = 0) const;
  /// The weight's gradient, and dx = dy · weight + addend.
  void backward(const Pass& pass, const Matrix& x, const Matrix& dy, const Matrix& dx,
                const Matrix& addend = {}) const;

 private:
  void multiply(const Pass& pass, const Product& product) const;

  Backend& backend_;
  const Parameter& weight_;
};

/// An RMS norm over the whole row, or over each head followed by RoPE.
class Norm {
 public:
  Norm(const ModelContext& context, const std::string& name, Index size);

  float* take_partials(Arena& scratch) const {
    return scratch.take<float>(norm_partials(device_, weight_.cols));
  }

  void forward(const Pass& pass, const Matrix& x, const Matrix& out, const Matrix& angles = {}) const;
  /// Takes `out`, `x`, `add_to_x` and `partials` from `grads`.
  void backward(const Pass& pass, const Matrix& x, NormGrads grads, const Matrix& angles = {}) const;

 private:
  NormArgs args(const Matrix& x, const Matrix& angles) const {
    return {x, weight_.cols, weight_.floats(), offset_, eps_, angles};
  }

  const Device& device_;
  float offset_;
  float eps_;
  const Parameter& weight_;
};

/// The norm at the start of a block, whose gradient joins the residual stream's.
class PreNorm {
 public:
  struct Buffers {
    Matrix out;
    Matrix d_out;
    float* partials = nullptr;
  };

  PreNorm(const ModelContext& context, const std::string& name)
      : norm_(context, name, context.config.hidden), type_(context.type), hidden_(context.config.hidden) {}

  Buffers lay_out(Arenas& arenas, Index rows) const {
    return {arenas.saved.matrix(type_, rows, hidden_), arenas.scratch.matrix(type_, rows, hidden_),
            norm_.take_partials(arenas.scratch)};
  }

  void forward(const Pass& pass, const Buffers& buffers, const Matrix& x) const {
    norm_.forward(pass, x, buffers.out);
  }

  void backward(const Pass& pass, const Buffers& buffers, const Matrix& x, const Matrix& grad,
                bool add = true) const {
    norm_.backward(pass, x, {.out = buffers.d_out, .x = grad, .add_to_x = add, .partials = buffers.partials});
  }

 private:
  Norm norm_;
  DType type_;
  Index hidden_;
};

/// The end of an MLP, from its gate and up values on: out = addend + down · (SiLU(gate) ⊙ up × scale).
class GatedDown {
 public:
  struct Buffers {
    Matrix gate_up;
    Matrix activation;
    Matrix d_activation;
  };

  GatedDown(const ModelContext& context, const std::string& name, Index width);

  Buffers lay_out(Arenas& arenas, Index rows) const;
  void forward(const Pass& pass, const Buffers& buffers, const float* scale, const Matrix& addend,
               const Matrix& out) const;
  void backward(const Pass& pass, const Buffers& buffers, const float* scale, const Matrix& d_out,
                const Matrix& d_gate_up, float* d_scale) const;

 private:
  const ModelContext& context_;
  Index width_;
  Linear down_;
};

}  // namespace sheaf
