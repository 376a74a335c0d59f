#include "families/common_keys.hpp"

namespace sheaf {
namespace {

/// The published folders bring DeepSeek's own code for what transformers has too.
void check_own_code(const Value& classes) {
  for (const Value& name : classes.items) {
    if (!name.text.starts_with("modeling_deepseek.") && !name.text.starts_with("configuration_deepseek.")) {
      reject_value(name,
                   "this code is not DeepSeek's, and may differ from the model_type; if it does not, list "
                   "auto_map in the deck's model.ignore_config_keys");
    }
  }
}

LatentSpec read_latent(ConfigReader& config) {
  const auto count = integer(1, max_count);
  const auto rank = integer(1, max_width);
  LatentSpec latent{
      config.get("num_attention_heads", count, "Query heads."),
      config.get("q_lora_rank", rank, "The width of the queries' latent rows; `null` for none.", "1536"),
      config.get("kv_lora_rank", rank, "The width of the keys' and values' latent rows.", "512"),
      config.get("qk_nope_head_dim", count, "The part of a query or a key that does not rotate.", "128"),
      config.get("qk_rope_head_dim", count, "The part that does; it is even.", "64"),
      config.get("v_head_dim", count, "A value's size.", "128"),
      config.get("rope_interleave", boolean(), "RoPE pairs neighbours, and not a head's halves.", "true")};
  if (config.is_null("q_lora_rank")) latent.query_rank = 0;
  if (config.is_file() && config.is_null("rope_interleave")) latent.interleaved = false;
  if (latent.rotary_size % 2 != 0)
    config.reject("qk_rope_head_dim", "RoPE needs an even size, not {}", latent.rotary_size);
  for (const auto& [name, size] : {std::pair{"num_key_value_heads", latent.heads},
                                   {"head_dim", latent.rotary_size},
                                   {"qk_head_dim", latent.key_size()}}) {
    if (config.find(name, count, "").value_or(size) != size)
      config.reject(name, "latent attention's other keys make this {}", size);
  }
  config.keys.add_fixed("attention_bias", boolean(), "false");
  return latent;
}

ModelSpec describe(ConfigReader& config) {
  config.keys.add({"auto_map", "", "", "", check_own_code});
  const LatentSpec latent = read_latent(config);
  ModelSpec model = read_layers(config, {latent, read_mlp(config)});
  model.rope_score_scale = read_rope(config, latent.rotary_size, model);
  read_sigmoid_experts(config, model);
  return model;
}

}  // namespace

/// DeepSeek-V3 and R1 (arXiv:2412.19437), and Kimi K2 and Moonlight, which have the same design.
Family deepseek_v3_family() {
  return {.model_type = "deepseek_v3",
          .other_type = "kimi_k2",
          .architecture = "DeepseekV3",
          .defaults =
              "vocab_size: 129280, hidden_size: 7168, intermediate_size: 18432, num_hidden_layers: 61, "
              "num_attention_heads: 128, max_position_embeddings: 4096, n_routed_experts: 256, "
              "num_experts_per_tok: 8, moe_intermediate_size: 2048, n_group: 8, topk_group: 4, "
              "routed_scaling_factor: 2.5, first_k_dense_replace: 3, router_aux_loss_coef: 0",
          .key_aliases = {{"n_routed_experts", "num_local_experts"}},
          .describe = describe,
          .names = sigmoid_experts_names()};
}

}  // namespace sheaf
