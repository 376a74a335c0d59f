#include "families/common_keys.hpp"

namespace sheaf {
namespace {

MoeSpec read_experts(ConfigReader& config) {
  const auto positive = number(Bound::open, 0);
  MoeSpec moe{.experts = config.get("num_local_experts", integer(1, max_experts), "Experts in a layer."),
              .width = config.get("intermediate_size", integer(1, max_width), "An expert's width."),
              .biases = true};
  moe.clamped.alpha =
      config.get("swiglu_alpha", positive, "Multiplies the gate within its sigmoid.", "1.702");
  moe.clamped.limit =
      config.get("swiglu_limit", positive, "Clamps the experts' gate and up projection.", "7");
  return read_router(config, moe);
}

ModelSpec describe(ConfigReader& config) {
  if (config.is_null("sliding_window"))
    reject_value(*config.map.entry("sliding_window"),
                 "transformers needs one; to use none, list only full_attention in layer_types");
  const bool biases =
      config.get("attention_bias", boolean(), "Biases on all of attention's projections.", "true");
  ModelSpec model = read_decoder(config, {.qkv_bias = biases, .output_bias = biases, .sinks = true},
                                 read_experts(config), full_or_sliding());
  for (std::size_t layer = 1; config.map.find("layer_types") == nullptr && layer < model.layers.size();
       layer += 2)
    std::get<AttentionSpec>(model.layers[layer][0]).window = 0;
  // For OpenAI's own code. transformers reads neither.
  for (const char* name : {"experts_per_token", "initial_context_length"}) config.keys.add_ignored(name);
  return model;
}

}  // namespace

/// OpenAI's gpt-oss (arXiv:2508.10925): attention with sinks, and a window in every other layer.
Family gpt_oss_family() {
  return {
      .model_type = "gpt_oss",
      .architecture = "GptOss",
      .defaults =
          "vocab_size: 201088, hidden_size: 2880, intermediate_size: 2880, num_hidden_layers: 36, "
          "num_attention_heads: 64, num_key_value_heads: 8, head_dim: 64, max_position_embeddings: 131072, "
          "rms_norm_eps: 1e-5, rope_theta: 150000, sliding_window: 128, num_local_experts: 128, "
          "num_experts_per_tok: 4, "
          "rope_parameters: {rope_type: yarn, factor: 32, truncate: false, original_max_position_embeddings: "
          "4096}",
      .key_aliases = {{"num_local_experts", "num_experts"}},
      // The published 0.9, which transformers leaves out by default, would outweigh the language loss.
      .deck_keys = {"router_aux_loss_coef"},
      .describe = describe,
      .names = {.renames = {{"mlp.gate.", "mlp.router."}}, .interleaves_experts = true}};
}

}  // namespace sheaf
