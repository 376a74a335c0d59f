#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "model/multi_token.hpp"

namespace sheaf {

/// This pipeline stage's layers, with the embedding on the first stage and the LM head on the last.
class Decoder {
 public:
  Decoder(const ModelContext& context, const RunShape& shape);
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  /// Takes the memory for `in_flight`: a microbatch at its largest for each buffer set.
  void bind(Arenas& arenas, const std::vector<Microbatch>& in_flight);

  /// After `bind`: what each block's backward pass needs of its forward pass, in bytes.
  const std::vector<Index>& saved_bytes() const { return saved_bytes_; }

  // The residual stream between stages; see `Stage`.
  Matrix input(const Microbatch& mb) const { return stream(mb, 0); }
  Matrix output(const Microbatch& mb) const { return stream(mb, blocks_.size()); }
  Matrix gradient(const Microbatch& mb) const { return rows_of(mb, grad_); }

  /// Up to the stage's output.
  void forward(const Microbatch& mb) const;
  /// Instead of `backward`: writes `mb.token_losses` on the last stage.
  void score(const Microbatch& mb) const;
  /// After `forward`, on one rank: writes one row's logits to the fp32 `out`.
  void logits(const Microbatch& mb, Index row, const Matrix& out) const;
  /// Before `backward`, and outside any region: on the last stage, the token losses and their gradient.
  void head_backward(const Microbatch& mb) const;
  /// Writes the router losses and the other gradients. It calls `completed` with each `Parameter::layer` once
  /// those parameters' gradients are enqueued.
  void backward(const Microbatch& mb, const std::function<void(Index layer)>& completed) const;

 private:
  /// One microbatch's memory.
  struct BufferSet {
    std::vector<Matrix> stream;  ///< each block's input, and the last one's output
    std::vector<Arenas> arenas;  ///< each block's
  };

  Matrix rows_of(const Microbatch& mb, const Matrix& stream) const {
    return stream.row_range(0, mb.table().rows / context_.shape.tensor);
  }
  Matrix stream(const Microbatch& mb, std::size_t block) const {
    return rows_of(mb, sets_.at(mb.buffer_set).stream.at(block));
  }
  Index layer_of(std::size_t block) const {
    return layers_.first + static_cast<Index>(block / blocks_per_layer);
  }
  bool is_recomputed(std::size_t block) const {
    return shape_.recomputed.contains(layers_.first * blocks_per_layer + static_cast<Index>(block));
  }
  bool has_backward(std::size_t block) const {
    return shape_.trains && layer_of(block) >= shape_.tuning.lowest_layer;
  }
  bool keeps_activations(std::size_t block) const { return has_backward(block) && !is_recomputed(block); }
  bool keeps_input(std::size_t block) const;
  void run_block(const Microbatch& mb, std::size_t block, bool again = false) const;

  const ModelContext& context_;
  const RunShape& shape_;
  IndexRange layers_;
  std::optional<Embedding> embedding_;
  std::vector<std::unique_ptr<Block>> blocks_;
  std::optional<Embedding> mtp_embedding_;  ///< on a last stage that is not the first
  std::optional<LmHead> head_;
  std::optional<MultiToken> multi_token_;

  std::vector<BufferSet> sets_;
  std::vector<Index> saved_bytes_;
  Arenas end_arenas_;  ///< the embedding's and the head's, which keep nothing from call to call
  Matrix grad_;
};

}  // namespace sheaf
