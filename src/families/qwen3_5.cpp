// Qwen3.5, dense and with experts: Gated DeltaNet in most layers, gated attention in the rest, a multi-token
// layer and a vision encoder.

#include "families/common_keys.hpp"

namespace sheaf {
namespace {

constexpr const char* shared_defaults =
    "vocab_size: 248320, num_attention_heads: 16, head_dim: 256, partial_rotary_factor: 0.25, "
    "max_position_embeddings: 32768, ";

ModelSpec describe(ConfigReader& config, const BlockSpec& feed_forward) {
  return read_hybrid(config, {.output_gate = true, .qk_norm = true}, feed_forward);
}

MoeSpec read_experts(ConfigReader& config) {
  if (!config.get("norm_topk_prob", boolean(), "", "true"))
    config.reject("norm_topk_prob", "Qwen3.5 always scales the weights");
  return read_hybrid_experts(config);
}

}  // namespace

Family qwen3_5_family() {
  return {.model_type = "qwen3_5",
          .text_type = "qwen3_5_text",
          .architecture = "Qwen3_5",
          .defaults =
              std::string(shared_defaults) +
              "hidden_size: 4096, intermediate_size: 12288, num_hidden_layers: 32, num_key_value_heads: 4",
          .describe = [](ConfigReader& config) { return describe(config, read_mlp(config)); },
          .names = {.nested_root = "model.language_model."}};
}

Family qwen3_5_moe_family() {
  return {.model_type = "qwen3_5_moe",
          .text_type = "qwen3_5_moe_text",
          .architecture = "Qwen3_5Moe",
          .defaults = std::string(shared_defaults) +
                      "hidden_size: 2048, num_hidden_layers: 40, num_key_value_heads: 2, num_experts: 256, "
                      "num_experts_per_tok: 8, moe_intermediate_size: 512",
          .key_aliases = {{"num_experts", "num_local_experts"}},
          .describe = [](ConfigReader& config) { return describe(config, read_experts(config)); },
          .names = {.expert_matrices = {"gate_proj.weight", "up_proj.weight", "down_proj.weight"},
                    .nested_root = "model.language_model."}};
}

}  // namespace sheaf
