#include <algorithm>

#include "families/common_keys.hpp"

namespace sheaf {
namespace {

ModelSpec describe(ConfigReader& config) {
  ModelSpec model = read_decoder(config, {.qk_norm = true}, read_mlp(config));
  MoeSpec moe{.experts = config.get("num_experts", integer(0, max_experts), "Experts in a layer."),
              .width = config.get("moe_intermediate_size", integer(1, max_width), "An expert's width.")};
  moe.renormalize = config.get("norm_topk_prob", boolean(), "Scale the chosen experts' weights to sum to 1.");
  moe = read_router(config, moe);
  const Index step =
      config.get("decoder_sparse_step", integer(1), "Every so many layers one has experts.", "1");
  const auto dense =
      config.get("mlp_only_layers", list_of(integer(0)), "The layers without experts, from 0.", "[]");
  if (!dense.empty() && std::ranges::max(dense) >= std::ssize(model.layers) && !config.is_file())
    config.reject("mlp_only_layers", "there is no layer {}; they count from 0", std::ranges::max(dense));
  for (Index layer = 0; layer < std::ssize(model.layers); ++layer) {
    if (moe.experts > 0 && (layer + 1) % step == 0 && std::ranges::count(dense, layer) == 0)
      model.layers[layer][1] = moe;
  }
  return model;
}

}  // namespace

/// Qwen3 with experts in some or all layers (Yang et al., arXiv:2505.09388).
Family qwen3_moe_family() {
  return {
      .model_type = "qwen3_moe",
      .architecture = "Qwen3Moe",
      .defaults =
          "vocab_size: 151936, hidden_size: 2048, intermediate_size: 6144, num_hidden_layers: 24, "
          "num_attention_heads: 32, num_key_value_heads: 4, max_position_embeddings: 32768, "
          "use_sliding_window: false, num_experts: 128, num_experts_per_tok: 8, moe_intermediate_size: 768, "
          "norm_topk_prob: false, sliding_window: 4096",
      .key_aliases = {{"num_experts", "num_local_experts"}},
      .describe = describe,
      .names = {.expert_matrices = {"gate_proj.weight", "up_proj.weight", "down_proj.weight"},
                .exports_parts = true}};
}

}  // namespace sheaf
