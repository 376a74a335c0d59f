#pragma once

#include <memory>
#include <vector>

#include "model/layers.hpp"

namespace sheaf {

/// What a pass keeps of its layers.
enum class Keep : std::uint8_t {
  everything,    ///< for the backward pass
  layer_inputs,  ///< the backward pass computes the rest again
  nothing,       ///< there is no backward pass
};

/// The embedding, the layers and the head with its loss.
class Decoder {
 public:
  /// `config` and `backend` must outlive the decoder.
  Decoder(const ModelConfig& config, DType type, const PassShape& shape, Keep keep, Backend& backend);
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  Parameters& parameters() { return parameters_; }
  const Parameters& parameters() const { return parameters_; }
  const Operations& operations() const { return operations_; }

  /// Takes the memory of a pass on `table`, the largest that will come.
  void bind(Arenas& arenas, const PieceTable& table);

  /// The per-layer regions of a training pass, with `later_backward` left out.
  std::vector<Region> regions() const;

  /// Writes `pass.token_losses`.
  void forward(const Pass& pass) const;
  /// Also the router losses and all gradients.
  void forward_backward(const Pass& pass) const;

 private:
  /// A block with its input and its memory.
  struct Stage {
    std::unique_ptr<Block> block;
    Matrix input;
    Arenas arenas;
  };

  struct HeadBuffers {
    PreNorm::Buffers norm;
    Workspace workspace;
  };

  static constexpr std::size_t stages_per_layer = 2;

  HeadBuffers lay_out_head(Arenas& arenas, Index rows) const;
  void run_stage(const Pass& pass, std::size_t stage) const;
  /// Everything up to the head's input.
  HeadArgs run_layers(const Pass& pass, const HeadBuffers& head) const;

  Keep keep_;
  Operations operations_;
  Parameters parameters_;
  ModelContext context_;
  const Parameter& embedding_;
  const Parameter& head_;
  PreNorm final_norm_;
  std::vector<Stage> stages_;
  Matrix output_;  ///< of the last layer
  Matrix grad_;    ///< of the residual stream
  Arenas head_arenas_;
};

}  // namespace sheaf
