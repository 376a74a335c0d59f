#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/scalar.hpp"
#include "deck/vision_config.hpp"

namespace sheaf {

enum class MixerKind : std::uint8_t { attention, delta };
enum class BalanceLoss : std::uint8_t { aux_loss, seq_aux_loss, global_aux_loss };

struct LayerKind {
  MixerKind mixer = MixerKind::attention;
  bool routed = false;  ///< experts instead of one dense MLP
};

struct AttentionConfig {
  Index query_heads = 0;
  Index kv_heads = 0;
  Index head_size = 0;
  bool output_gate = false;
  bool qk_norm = false;
  /// One per rotated pair (j, j + size()), with any scaling of the RoPE type applied.
  std::vector<float> inverse_frequencies;
};

struct DeltaConfig {
  Index key_heads = 0;
  Index value_heads = 0;
  Index key_size = 0;
  Index value_size = 0;
  Index conv_width = 0;
};

struct MoeConfig {
  Index experts = 0;
  Index top_k = 0;
  Index width = 0;
  Index shared_width = 0;  ///< 0 for no shared expert
  bool renormalize = true;
  BalanceLoss balance = BalanceLoss::aux_loss;
  float balance_coefficient = 0;
  std::string coefficient_origin;  ///< for the log: the deck, config.json or the default
  float z_coefficient = 0;
};

/// A decoder of any supported family, as switches on the same blocks.
struct ModelConfig {
  std::string model_type;
  Index vocabulary = 0;
  Index hidden = 0;
  Index mlp_width = 0;
  std::vector<LayerKind> layers;
  float norm_eps = 1e-6F;
  bool zero_centered_norms = false;  ///< a norm's factor is 1 + w
  bool tied_head = false;
  float init_std = 0.02F;
  std::optional<std::int32_t> end_token;  ///< `eos_token_id`, the first if it is a list
  AttentionConfig attention;
  DeltaConfig delta;
  MoeConfig moe;
  bool has_mtp = false;  ///< whether the run has the multi-token layer
  std::optional<VisionConfig> vision;
  std::string why_no_vision = "the model has no vision_config";  ///< for the error, if the data has images

  LayerKind mtp_layer() const { return {MixerKind::attention, moe.experts > 0}; }
  /// With the multi-token layer last, if there is one.
  std::vector<LayerKind> all_layers() const {
    std::vector<LayerKind> all = layers;
    if (has_mtp) all.push_back(mtp_layer());
    return all;
  }
};

}  // namespace sheaf
