#include "families/common_keys.hpp"

namespace sheaf {
namespace {

ModelSpec describe(ConfigReader& config) {
  const AttentionSpec attention{
      .qk_norm = config.get("use_qk_norm", boolean(), "A norm on each query and key.", "false"),
      .qkv_bias = config.get("attention_bias", boolean(), "Biases on queries, keys and values.", "false")};
  ModelSpec model = read_decoder(config, attention, read_mlp(config));
  read_sigmoid_experts(config, model);
  return model;
}

}  // namespace

/// GLM-4.5 to 4.7 (arXiv:2508.06471): grouped-query attention, and DeepSeek-V3's experts.
Family glm4_moe_family() {
  return {
      .model_type = "glm4_moe",
      .architecture = "Glm4Moe",
      .defaults =
          "vocab_size: 151552, hidden_size: 4096, intermediate_size: 10944, num_hidden_layers: 46, "
          "num_attention_heads: 96, num_key_value_heads: 8, max_position_embeddings: 131072, "
          "rms_norm_eps: 1e-5, partial_rotary_factor: 0.5, n_routed_experts: 128, num_experts_per_tok: 8, "
          "moe_intermediate_size: 1408, n_group: 1, topk_group: 1, routed_scaling_factor: 1, "
          "first_k_dense_replace: 1, router_aux_loss_coef: 0",
      .key_aliases = {{"n_routed_experts", "num_local_experts"}},
      .describe = describe,
      .names = sigmoid_experts_names()};
}

}  // namespace sheaf
