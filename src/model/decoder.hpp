#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "model/multi_token.hpp"

namespace sheaf {

/// The layers of this rank's pipeline stages, with the embedding on the first stage and the LM head on the
/// last. A microbatch says which stage it is in.
class Decoder {
 public:
  Decoder(const ModelContext& context, const RunShape& shape);
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  /// Takes the memory for `in_flight`: a microbatch at its largest for each buffer set.
  void bind(Arenas& arenas, const std::vector<Microbatch>& in_flight);

  /// After `bind`: what each block's backward pass needs of its forward pass, in bytes.
  const std::vector<Index>& saved_bytes() const { return saved_bytes_; }

  /// After `bind`: where a layer's activations start in the saved arena.
  Index saved_start(Index layer) const {
    return sets_.front().arenas.at(layer * blocks_per_layer).saved.used();
  }

  // The residual stream between stages; see `StageRunner`.
  Matrix input(const Microbatch& mb) const { return rows_of(mb, set_of(mb).stream.front()); }
  Matrix output(const Microbatch& mb) const { return rows_of(mb, set_of(mb).stream.back()); }
  Matrix gradient(const Microbatch& mb) const { return rows_of(mb, set_of(mb).grad); }

  /// Starts to bring a layer's parameters. A pass calls it one layer ahead.
  using Fetch = std::function<Event(Index layer)>;

  /// Up to the stage's output.
  void forward(const Microbatch& mb, const Fetch& fetch) const;
  /// Instead of `backward`: writes `mb.token_losses` on the last stage.
  void score(const Microbatch& mb) const;
  /// After `forward`, on one rank: writes one row's logits to the fp32 `out`.
  void logits(const Microbatch& mb, Index row, const Matrix& out) const;
  /// Before `backward`, and outside any region: on the last stage, the token losses and their gradient.
  void head_backward(const Microbatch& mb) const;
  /// Writes the router losses and the other gradients. It calls `completed` with each `Parameter::layer` once
  /// those parameters' gradients are enqueued.
  void backward(const Microbatch& mb, const Fetch& fetch,
                const std::function<void(Index layer)>& completed) const;

 private:
  /// One microbatch's memory.
  struct BufferSet {
    IndexRange blocks;           ///< its stage's
    std::vector<Matrix> stream;  ///< each block's input, and the last one's output
    std::vector<Arenas> arenas;  ///< each block's
    Matrix grad;
  };

  Matrix rows_of(const Microbatch& mb, const Matrix& stream) const {
    return stream.row_range(0, mb.table().rows / context_.shape.tensor);
  }
  const BufferSet& set_of(const Microbatch& mb) const { return sets_.at(mb.buffer_set); }
  Matrix stream(const Microbatch& mb, Index block) const {
    return rows_of(mb, set_of(mb).stream.at(block - set_of(mb).blocks.first));
  }
  const Arenas& arenas_of(const Microbatch& mb, Index block) const {
    return set_of(mb).arenas.at(block - set_of(mb).blocks.first);
  }
  bool is_last(const Microbatch& mb) const { return mb.stage + 1 == context_.mesh.keys().stages(); }
  bool is_recomputed(Index block) const { return shape_.recomputed.contains(block); }
  bool has_backward(Index block) const {
    return shape_.trains && block / blocks_per_layer >= shape_.tuning.lowest_layer;
  }
  bool keeps_activations(Index block) const { return has_backward(block) && !is_recomputed(block); }
  bool keeps_input(Index block) const;
  BufferSet take_streams(Arena& saved, const Microbatch& largest) const;
  void run_block(const Microbatch& mb, Index block, bool again = false) const;

  const ModelContext& context_;
  const RunShape& shape_;
  std::optional<Embedding> embedding_;
  std::vector<std::unique_ptr<Block>> blocks_;  ///< of the whole model; null for other ranks'
  std::optional<Embedding> mtp_embedding_;      ///< on a last stage that is not the first
  std::optional<LmHead> head_;
  std::optional<MultiToken> multi_token_;

  std::vector<BufferSet> sets_;
  std::vector<Index> saved_bytes_;
  Arenas end_arenas_;  ///< the embedding's and the head's, which keep nothing from call to call
};

}  // namespace sheaf
