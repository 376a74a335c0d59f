#include "families/common_keys.hpp"

namespace sheaf {

/// Qwen3 (Yang et al., arXiv:2505.09388): Llama with a norm on each query and key.
Family qwen3_family() {
  return {.model_type = "qwen3",
          .architecture = "Qwen3",
          .defaults =
              "vocab_size: 151936, hidden_size: 4096, intermediate_size: 22016, num_hidden_layers: 32, "
              "num_attention_heads: 32, num_key_value_heads: 32, head_dim: 128, "
              "max_position_embeddings: 32768, use_sliding_window: false, sliding_window: 4096, "
              "max_window_layers: 28",
          .describe = [](ConfigReader& config) {
            return read_decoder(config, {.qk_norm = true}, read_mlp(config), full_or_sliding());
          }};
}

}  // namespace sheaf
