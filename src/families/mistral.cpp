#include "families/common_keys.hpp"

namespace sheaf {

/// Mistral 7B (Jiang et al., arXiv:2310.06825) and its successors: Llama, and in the first of them a window.
Family mistral_family() {
  return {.model_type = "mistral",
          .architecture = "Mistral",
          .defaults =
              "vocab_size: 32000, hidden_size: 4096, intermediate_size: 14336, num_hidden_layers: 32, "
              "num_attention_heads: 32, num_key_value_heads: 8, max_position_embeddings: 131072, "
              "sliding_window: 4096",
          .describe = [](ConfigReader& config) {
            return read_decoder(config, {}, read_mlp(config), full_or_sliding());
          }};
}

}  // namespace sheaf
