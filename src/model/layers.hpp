#pragma once

#include "kernels/norm.hpp"
#include "model/block.hpp"

// The small layers that blocks are made of.

namespace sheaf {

/// Its products run in fp8 if the run allows that and the backend gains from it.
class Linear {
 public:
  enum class Fp8 : std::uint8_t { allowed, never };

  Linear(const ModelContext& context, const Parameter& weight, Fp8 fp8 = Fp8::allowed);

  Index inputs() const { return weight_.cols; }
  Index outputs() const { return weight_.rows; }

  /// In fp8 the layer runs its input's last step itself, and keeps its own copy for the backward pass.
  bool makes_input() const { return fp8_ != nullptr; }
  /// Only fp8 takes memory.
  Workspace lay_out(Arenas& arenas) const { return fp8_ != nullptr ? arenas.workspace(*fp8_) : Workspace{}; }

  /// y = input · weightᵀ + addend. The input has no step unless `makes_input`.
  void forward(const Pass& pass, const Workspace& workspace, const LinearInput& input, const Matrix& y,
               const Matrix& addend = {}) const;
  /// The weight's gradient, and dx = dy · weight + addend. `x` may be absent if `makes_input`.
  void backward(const Pass& pass, const Workspace& workspace, const Matrix& x, const Matrix& dy,
                const Matrix& dx, const Matrix& addend = {}) const;

 private:
  Backend& backend_;
  const Parameter& weight_;
  Fp8Linear* fp8_;
};

/// An RMS norm over the whole row, or over each head followed by RoPE.
class Norm {
 public:
  Norm(const ModelContext& context, const std::string& name, Index size);

  float* take_partials(Arena& scratch) const {
    return scratch.take<float>(norm_partials(device_, weight_.cols));
  }

  void forward(const Pass& pass, const Matrix& x, const Matrix& out, const Matrix& angles = {}) const;
  /// Instead of `forward` over whole rows, for a `Linear` that makes its input.
  LinearInput as_input(const Matrix& x) const {
    return {.x = x,
            .step = LinearInput::Step::rms_norm,
            .weight = weight_.floats(),
            .offset = offset_,
            .eps = eps_};
  }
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

/// The weight that takes this tensor rank's `inputs`, of `all_inputs`, back to the residual stream.
const Parameter& declare_output(const ModelContext& context, const std::string& name, Index all_inputs,
                                Share inputs);

/// out = addend + down · (SiLU(gate · x) ⊙ up · x × scale), over this tensor rank's part of the width.
class Mlp {
 public:
  struct Buffers {
    Matrix gate_up;
    Matrix activation;  ///< absent if the last product makes it
    Matrix d_gate_up;
    Matrix d_activation;
    Workspace gate_up_space;
    Workspace down_space;
    // For each row, if the caller sets them.
    const float* scale = nullptr;
    float* d_scale = nullptr;
  };

  Mlp(const ModelContext& context, const std::string& prefix, Index width);

  const Linear& first() const { return gate_up_; }

  Buffers lay_out(Arenas& arenas, const Pass& pass) const;
  void forward(const Pass& pass, const Buffers& buffers, const LinearInput& input, const Matrix& out,
               const Matrix& addend) const;
  void backward(const Pass& pass, const Buffers& buffers, const Matrix& x, const Matrix& d_out,
                const Matrix& d_x, const Matrix& addend = {}) const;

 private:
  LinearInput activate(const Pass& pass, const Buffers& buffers) const;

  const ModelContext& context_;
  Share width_;
  Linear gate_up_;
  Linear down_;
};

}  // namespace sheaf
