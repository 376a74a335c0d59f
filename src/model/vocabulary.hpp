#pragma once

#include "model/residual.hpp"

// The two ends of the decoder. Tensor ranks each hold a part of the vocabulary.

namespace sheaf {

/// The weight of the embedding, or of a head that is tied to it.
const Parameter& declare_embedding(const ModelContext& context);

class Embedding {
 public:
  explicit Embedding(const ModelContext& context) : context_(context), weight_(declare_embedding(context)) {}

  const Parameter& weight() const { return weight_; }

  void plan(Arenas& arenas, const Pass& pass) const { all_rows(arenas, pass, {}); }
  void forward(const Pass& pass, Arenas arenas, const Matrix& out) const;
  /// `started` says that a tied head has written the weight's gradient in this pass.
  void backward(const Pass& pass, Arenas arenas, const Matrix& grad, bool started) const;

 private:
  /// A matrix with the rows of all tensor ranks, which on one rank is `own`.
  Matrix all_rows(Arenas& arenas, const Pass& pass, const Matrix& own) const;

  const ModelContext& context_;
  const Parameter& weight_;
};

/// The final norm, the head and the loss.
class Scorer {
 public:
  /// `embedding` is this stage's, if it has one.
  Scorer(const ModelContext& context, const Embedding* embedding);

  void plan(Arenas& arenas, const Pass& pass) const { lay_out(arenas, pass); }
  /// Writes `pass.token_losses`.
  void forward(const Pass& pass, Arenas arenas, const Matrix& x) const;
  /// Also overwrites `grad` with that of `x`.
  void forward_backward(const Pass& pass, Arenas arenas, const Matrix& x, const Matrix& grad) const;

  // The steps of `forward_backward`, for a second loss on the same head.
  struct Buffers {
    Residual::Buffers edge;
    HeadArgs head;
  };

  Buffers lay_out(Arenas& arenas, const Pass& pass) const;
  const Residual& norm() const { return norm_; }
  /// Writes the losses, and the gradients of `*scale` times their sum.
  void score_backward(const Pass& pass, const Buffers& buffers, const float* scale, bool accumulate) const;

 private:
  Head& head_;
  const Parameter& weight_;
  Residual norm_;
};

}  // namespace sheaf
