#include "families/common_keys.hpp"

namespace sheaf {

/// Qwen2 and Qwen2.5 (Yang et al., arXiv:2407.10671): Llama with biases on the queries, keys and values.
Family qwen2_family() {
  return {.model_type = "qwen2",
          .architecture = "Qwen2",
          .defaults =
              "vocab_size: 151936, hidden_size: 4096, intermediate_size: 22016, num_hidden_layers: 32, "
              "num_attention_heads: 32, num_key_value_heads: 32, max_position_embeddings: 32768, "
              "use_sliding_window: false, sliding_window: 4096, max_window_layers: 28",
          .describe = [](ConfigReader& config) {
            // transformers' Qwen2 has its biases whatever this says.
            config.keys.add_ignored("attention_bias");
            config.keys.add_fixed("use_mrope", boolean(), "false");
            return read_decoder(config, {.qkv_bias = true}, read_mlp(config), full_or_sliding());
          }};
}

}  // namespace sheaf
