#pragma once

#include "model/block.hpp"

namespace sheaf {

/// LoRA (Hu et al., arXiv:2106.09685) on those tensors of a fused weight that the run adapts: each one's
/// outputs gain scale × x · Aᵀ · Bᵀ. The factors are fused as the weight is, the A matrices one above the
/// other and the B matrices as blocks among zeros, so one GEMM serves all tensors.
class Adapter {
 public:
  /// Each has the ranks of all tensors side by side.
  struct Buffers {
    Matrix sums;       ///< fp32 scratch, so that the next two are rounded once
    Matrix reduced;    ///< scale × x · Aᵀ
    Matrix d_reduced;  ///< the gradient of x · Aᵀ
  };

  /// Nothing if no tensor of `weight` is adapted.
  static std::optional<Adapter> of(const ModelContext& context, const Parameter& weight);
  /// A's, by peft's kaiming_uniform with a = √5. B starts at zero.
  static Init first_values(Index inputs);

  Buffers lay_out(Arenas& arenas, DType type, Index rows) const;

  // Each pass runs all of its GEMMs but the last and returns that, for the layer to join with its own.
  Gemm forward(const Buffers& b, const Matrix& x) const;  ///< without its `out`
  Gemm backward(const Buffers& b, bool accumulate, const Matrix& x, const Matrix& dy, const Matrix& dx,
                const Matrix& addend) const;

 private:
  /// A rectangle of `b_` that is not zero.
  struct Block {
    IndexRange outputs;
    IndexRange ranks;
  };

  Adapter(const ModelContext& context, const Parameter& weight,
          const std::vector<const NamedTensor*>& tensors);

  Backend& backend_;
  float scale_;
  Parameter* a_;
  Parameter* b_;
  std::vector<Block> blocks_;
};

}  // namespace sheaf
