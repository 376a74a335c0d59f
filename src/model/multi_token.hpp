#pragma once

#include <array>
#include <memory>

#include "model/vocabulary.hpp"

namespace sheaf {

/// Multi-token prediction: one more layer reads a row's final state and the next token, and predicts the
/// token after that through the same head. It runs on the last stage, forward and backward in one call.
class MultiToken {
 public:
  MultiToken(const ModelContext& context, const Embedding& embedding, const Scorer& scorer);

  std::vector<Region> regions() const;
  void plan(Arenas& arenas, const Pass& pass) const { lay_out(arenas, pass); }
  /// Instead of the scorer's: takes both losses, and overwrites `grad` with their gradient of `x`.
  /// It starts the embedding's gradient.
  void forward_backward(const Pass& pass, Arenas arenas, const Matrix& x, const Matrix& grad) const;

 private:
  struct Buffers {
    Scorer::Buffers main;
    Scorer::Buffers ahead;
    std::int32_t* own_targets = nullptr;
    float* norm_partials = nullptr;
    Matrix embedded;
    Matrix joined;  ///< the normed embedding, and beside it the normed state
    Matrix d_joined;
    std::array<Matrix, 3> stream;
    Arenas embedding;
    std::array<Arenas, 2> blocks;
  };

  Buffers lay_out(Arenas& arenas, const Pass& pass) const;

  const ModelContext& context_;
  const Embedding& embedding_;
  const Scorer& scorer_;
  Norm embedding_norm_;
  Norm state_norm_;
  Linear join_;
  std::array<std::unique_ptr<Block>, 2> blocks_;
  Residual final_norm_;
};

}  // namespace sheaf
