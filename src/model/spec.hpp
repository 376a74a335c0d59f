#pragma once

#include <functional>
#include <optional>
#include <variant>

#include "model/blocks/attention.hpp"
#include "model/blocks/delta.hpp"
#include "model/blocks/latent.hpp"
#include "model/blocks/mlp.hpp"
#include "model/blocks/moe.hpp"
#include "model/blocks/ngram.hpp"
#include "model/vision/spec.hpp"

namespace sheaf {

// The tensor names that are known outside the blocks. A family maps them to its folders'.
inline constexpr const char* embedding_name = "model.embed_tokens.weight";
inline constexpr const char* head_name = "lm_head.weight";
inline constexpr const char* encoder_prefix = "model.visual.";
inline constexpr const char* multi_token_prefix = "mtp.";
inline constexpr const char* rope_table_suffix = "rotary_emb.inv_freq";  ///< older folders store it

/// Every kind of block. See block_spec.hpp for the members that each must have.
using BlockSpec = std::variant<AttentionSpec, DeltaSpec, LatentSpec, MlpSpec, MoeSpec, NgramSpec>;

/// A token mixer, and then a feed-forward block.
using LayerSpec = std::array<BlockSpec, 2>;

/// The ids that a deck's special tokens add to a folder's model.
struct NewTokens {
  Index first = 0;
  Index count = 0;
  // Of the embedding and the head: in the folder, and in the run.
  Index stored_rows = 0;
  Index rows = 0;
};

/// A model of any family, as plain values. The rest of the program learns of the model from this alone.
struct ModelSpec {
  std::string model_type;  ///< its family's
  Index vocabulary = 0;
  NewTokens new_tokens;
  Index hidden = 0;
  Index streams = 1;      ///< residual ones, each of `hidden` values; see `StreamMixer`
  Index stream_rank = 0;  ///< of their mixers' bottleneck
  std::vector<LayerSpec> layers;
  /// RoPE's, one for each rotated pair (j, j + size()), with any scaling applied.
  std::vector<float> inverse_frequencies;
  float rope_scale = 1;        ///< on RoPE's cosines and sines
  float rope_score_scale = 1;  ///< on latent attention's scores
  float norm_eps = 1e-6F;
  bool zero_centered_norms = false;  ///< a norm's factor is 1 + w
  bool tied_head = false;
  // Factors on the embedding, on each block's branch, and on the logits.
  float embedding_scale = 1;
  float residual_scale = 1;
  float logit_scale = 1;
  float init_std = 0.02F;
  std::optional<std::int32_t> end_token;  ///< `eos_token_id`, the first if it is a list
  std::optional<LayerSpec> mtp_layer;     ///< the multi-token layer, in a family that has one
  Index unused_layers = 0;     ///< multi-token layers that a folder may hold after the last, and no run reads
  bool has_mtp = false;        ///< whether the run uses it
  double document_length = 0;  ///< of a typical token's document in the run, to estimate attention's work
  /// Tensors of integers that follow from the config. A folder that stores one must have these values.
  std::map<std::string, std::vector<std::int64_t>> constants;
  std::optional<VisionSpec> vision;
  std::string why_no_vision = "the model has no vision_config";  ///< for the error, if the data has images

  Index stream_width() const { return streams * hidden; }
  /// The run's layers, where the multi-token layer counts as the last.
  Index all_layers() const { return std::ssize(layers) + (has_mtp ? 1 : 0); }
  const LayerSpec& layer(Index index) const {
    return index < std::ssize(layers) ? layers[index] : *mtp_layer;
  }

  /// The first block of a kind, or null.
  template <class Spec>
  const Spec* find() const {
    for (Index index = 0; index < all_layers(); ++index) {
      for (const BlockSpec& block : layer(index)) {
        if (const Spec* spec = std::get_if<Spec>(&block)) return spec;
      }
    }
    return nullptr;
  }

  /// Adds a block's work, with that of its way into and out of the streams.
  void count(const BlockSpec& block, Flops& flops) const;

  // Folds over the blocks.
  std::vector<NgramSpec> ngram_tables(const std::function<bool(Index)>& in_layer = {}) const;
  Index ngram_heads() const;
  bool uses(Scope scope) const;
  Flops flops(double tokens, double length_squares) const;
  LayoutNeeds layout_needs() const;
  /// What a resumed run must match, by keys such as "model.head_dim".
  std::map<std::string, std::string> facts() const;
};

}  // namespace sheaf
