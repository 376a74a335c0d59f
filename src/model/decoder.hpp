#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "model/buckets.hpp"
#include "model/encoder.hpp"
#include "model/multi_token.hpp"

namespace sheaf {

/// This pipeline stage's layers, with the embedding on the first stage and the head on the last. It also
/// holds the vision encoder, if the run has one, so that one list has all of the rank's parameters.
class Decoder {
 public:
  /// `config`, `backend` and `mesh` must outlive the decoder.
  Decoder(const ModelConfig& config, DType type, bool fp8, const PassShape& shape, Keep keep,
          Backend& backend, const Mesh& mesh, const std::optional<EncoderShape>& encoder);
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  const Parameters& parameters() const { return parameters_; }
  const Operations& operations() const { return operations_; }
  Buckets& buckets() { return *buckets_; }
  const Buckets& buckets() const { return *buckets_; }
  const ExpertLoads& loads() const { return loads_; }
  const std::optional<Encoder>& encoder() const { return encoder_; }

  /// Takes the memory for `frames`: the passes that can be in flight, each at its largest. What has to
  /// outlast a step comes from `state`.
  void bind(Arenas& arenas, Arena& state, const std::vector<Pass>& frames);

  /// The per-layer regions of a training pass, by scope, phase and layer.
  std::vector<Region> regions() const;

  // The residual stream between stages; see `Stage`.
  Matrix input(const Pass& pass) const { return stream(pass, 0); }
  Matrix output(const Pass& pass) const { return stream(pass, blocks_.size()); }
  Matrix gradient(const Pass& pass) const { return rows_of(pass, grad_); }

  /// Up to the stage's output.
  void forward(const Pass& pass) const;
  /// Instead of `backward`: writes `pass.token_losses` on the last stage.
  void score(const Pass& pass) const;
  /// Writes the token losses on the last stage, the router losses, and all gradients.
  void backward(const Pass& pass) const;

 private:
  /// One pass's memory.
  struct Frame {
    std::vector<Matrix> stream;  ///< each block's input, and the last one's output
    std::vector<Arenas> arenas;  ///< each block's
  };

  static constexpr std::size_t blocks_per_layer = 2;

  Matrix rows_of(const Pass& pass, const Matrix& stream) const {
    return stream.row_range(0, pass.table().rows / context_.shape.tensor);
  }
  Matrix stream(const Pass& pass, std::size_t block) const {
    return rows_of(pass, frames_.at(pass.frame).stream.at(block));
  }
  void run_block(const Pass& pass, std::size_t block) const;

  Keep keep_;
  Share layers_;
  Operations operations_;
  Parameters parameters_;
  ExpertLoads loads_;
  ModelContext context_;
  std::optional<Embedding> embedding_;
  std::vector<std::unique_ptr<Block>> blocks_;
  std::optional<Embedding>
      last_embedding_;  ///< the multi-token layer's, on a last stage that is not the first
  std::optional<Scorer> scorer_;
  std::optional<MultiToken> multi_token_;
  std::optional<Encoder> encoder_;
  std::optional<Buckets> buckets_;

  std::vector<Frame> frames_;
  Arenas end_arenas_;  ///< the embedding's and the scorer's, which keep nothing from call to call
  Matrix grad_;
};

}  // namespace sheaf
