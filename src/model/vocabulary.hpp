#pragma once

#include "kernels/target_rows.hpp"
#include "model/residual.hpp"

// The two ends of the decoder. Tensor ranks each hold a part of the vocabulary.

namespace sheaf {

class Embedding {
 public:
  explicit Embedding(const ModelContext& context);

  const Parameter& weight() const { return weight_; }

  void plan(const Microbatch& mb, Arenas& arenas) const { all_rows(mb, arenas, {}); }
  void forward(const Microbatch& mb, Arenas arenas, const Matrix& out) const;
  /// `started` says that another layer has written the weight's gradient in this microbatch. It may overwrite
  /// `grad`.
  void backward(const Microbatch& mb, Arenas arenas, const Matrix& grad, bool started) const;

 private:
  /// A matrix with the rows of all tensor ranks, of one stream. It is `own` if that is the same.
  Matrix all_rows(const Microbatch& mb, Arenas& arenas, const Matrix& own) const;
  /// This rank's rows of one stream.
  Matrix one_stream(const Matrix& all, const Matrix& own) const;
  void scale(const Matrix& rows) const;

  const ModelContext& context_;
  const Parameter& weight_;
};

/// The final norm, the projection to the vocabulary, and the cross-entropy. The last two leave out the rows
/// without a target, so their work differs from step to step and must not be in a `Region`.
class LmHead {
 public:
  /// `embedding` is this stage's, if it has one.
  LmHead(const ModelContext& context, const Embedding* embedding);

  struct Buffers {
    InputNorm::Buffers norm;
    HeadArgs head;      ///< without `x`
    PickedRows picked;  ///< unused if its count is that of all rows
    float* picked_losses = nullptr;
    Matrix spare;  ///< the picked rows' gradient, or else all normed rows times the logits' factor
  };

  Buffers lay_out(const Microbatch& mb, Arenas& arenas, const Matrix& x) const;

  /// Writes `mb.token_losses`.
  void forward(const Microbatch& mb, Arenas arenas, const Matrix& x) const;
  /// Also overwrites `grad` with that of `x`.
  void forward_backward(const Microbatch& mb, Arenas arenas, const Matrix& x, const Matrix& grad) const;
  /// Writes the logits of some rows to the fp32 `out`, on one tensor rank.
  void logits(Arenas arenas, const Matrix& x, const Matrix& out) const;

  // The steps of `forward_backward`, for a second loss on the same head.
  const InputNorm& norm() const { return norm_; }
  /// Points `b` at other targets of the same rows.
  void aim(Buffers& b, const std::int32_t* targets, const TargetRows& target_rows, float* losses) const;
  /// After the norm: writes the losses and, given a `scale`, the gradients of `*scale` times their sum.
  void score(const Buffers& b, const float* scale = nullptr, bool accumulate = false) const;

 private:
  /// `x` times the logits' factor: in `out`, unless that is 1.
  Matrix scaled(const Matrix& x, const Matrix& out) const;

  const ModelContext& context_;
  Head& head_;
  const Parameter& weight_;
  InputNorm norm_;
};

}  // namespace sheaf
