#include "families/common_keys.hpp"

namespace sheaf {
namespace {

ModelSpec describe(ConfigReader& config) {
  config.keys.add_fixed("router_jitter_noise", number(Bound::closed, 0), "0");
  const MoeSpec experts{
      .experts = config.get("num_local_experts", integer(1, max_experts), "Experts in a layer."),
      .width = config.get("intermediate_size", integer(1, max_width), "An expert's width.")};
  return read_decoder(config, {}, read_router(config, experts));
}

}  // namespace

/// Mistral with experts in every layer (Jiang et al., arXiv:2401.04088).
Family mixtral_family() {
  return {.model_type = "mixtral",
          .architecture = "Mixtral",
          .defaults =
              "vocab_size: 32000, hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 32, "
              "num_attention_heads: 32, num_key_value_heads: 8, max_position_embeddings: 131072, "
              "rms_norm_eps: 1e-5, rope_theta: 1e6, sliding_window: null, num_local_experts: 8, "
              "num_experts_per_tok: 2",
          .key_aliases = {{"num_local_experts", "num_experts"}},
          .describe = describe,
          .names = {.renames = {{".mlp.", ".block_sparse_moe."}},
                    .renames_modules = false,
                    .expert_matrices = {"w1.weight", "w3.weight", "w2.weight"},
                    .exports_parts = true}};
}

}  // namespace sheaf
