#pragma once

#include "families/config_reader.hpp"

// The groups of config keys that families share.

namespace sheaf {

inline constexpr Index max_width = Index{1} << 20;
inline constexpr Index max_count = 4096;  ///< of layers, heads or a head's values
inline constexpr Index max_experts = 65536;

/// A model whose layers are all `layer`, without RoPE. A family with further `mixers` among its `layer_types`
/// puts those in itself.
ModelSpec read_layers(ConfigReader& config, const LayerSpec& layer,
                      const std::vector<std::string>& mixers = {"full_attention"});
/// The same for attention with the family's switches and `feed_forward`, with RoPE. It has
/// windows if the family has a default for `sliding_window`, which may be null.
ModelSpec read_decoder(ConfigReader& config, const AttentionSpec& attention, const BlockSpec& feed_forward,
                       const std::vector<std::string>& mixers = {"full_attention"});

/// The `mixers` of a family whose `layer_types` say which layers have its `sliding_window`.
inline std::vector<std::string> full_or_sliding() { return {"full_attention", "sliding_attention"}; }

MlpSpec read_mlp(ConfigReader& config);

/// Adds the router's keys to the experts that `moe` has.
MoeSpec read_router(ConfigReader& config, MoeSpec moe);

/// Gives all but the first layers DeepSeek-V3's experts: a sigmoid router, and an ungated shared expert.
void read_sigmoid_experts(ConfigReader& config, ModelSpec& model);
TensorNames sigmoid_experts_names();

/// Qwen's Gated DeltaNet in most layers, `attention` in the rest, a multi-token layer and the vision encoder.
ModelSpec read_hybrid(ConfigReader& config, const AttentionSpec& attention, const BlockSpec& feed_forward,
                      bool sigmoid_gate = false);
/// Its experts, with a gated shared one.
MoeSpec read_hybrid_experts(ConfigReader& config);

/// Sets the inverse frequencies and their scale, as transformers computes them in fp32. Only a family with a
/// default for `partial_rotary_factor` may rotate part of a head. Returns the factor that YaRN's
/// `mscale_all_dim` puts on the scores of latent attention.
float read_rope(ConfigReader& config, Index head_size, ModelSpec& model);

/// Sets `model.vision` from a config's outer map and, for a `folder`, from its processor's config.
/// A model whose encoder Sheaf cannot use still trains on text: its error goes to `model.why_no_vision`.
void read_vision(const Value& outer, const std::filesystem::path& folder, ModelSpec& model);
/// A Markdown table of the encoder's keys.
std::string vision_key_reference();

}  // namespace sheaf
