#pragma once

#include "kernels/streams.hpp"
#include "model/linear.hpp"
#include "model/norm.hpp"

namespace sheaf {

/// How Qwen4 reads its residual streams, a gated form of hyper-connections (Zhu et al., arXiv:2409.19606).
/// With z the normed streams and n their number, a branch reads the mean of
/// sigmoid(up · SiLU(down · z / n)) ⊙ z over them, and joins stream s with the weight 2 sigmoid(inject[s] · z
/// / n).
///
/// Each tensor rank mixes its own rows.
class StreamMixer {
 public:
  /// Values, or their gradients.
  struct Rows {
    Matrix z;
    Matrix low;  ///< [down · z | inject · z]
    Matrix active;
    Matrix gates;
    Matrix weights;  ///< fp32; it has no columns unless the branch joins the streams
  };

  struct Buffers {
    Norm::Buffers norm;
    Rows values;
    Rows grads;
    Linear::Buffers down;
    Linear::Buffers up;
  };

  StreamMixer(const ModelContext& context, const std::string& prefix, bool joins);

  Buffers lay_out(Arenas& arenas, const Matrix& x) const;
  void forward(const Buffers& b, const Matrix& out) const;
  /// After the caller has written `grads.weights`. Overwrites `dx`, or with `add_to_dx` adds to it.
  void backward(const Buffers& b, bool accumulate, const Matrix& d_out, const Matrix& dx,
                bool add_to_dx) const;

 private:
  Squash function(Squash::Kind kind) const { return {kind, 1 / static_cast<float>(streams_)}; }
  Matrix lowered(const Rows& rows) const { return rows.low.col_range(0, rows.active.cols); }
  Matrix injected(const Rows& rows) const { return rows.low.col_range(rows.active.cols, rows.weights.cols); }

  const Device& device_;
  Index streams_;
  Norm norm_;
  Linear down_;
  Linear up_;
};

}  // namespace sheaf
