// What Qwen3.5 and Qwen4 share.

#include "families/common_keys.hpp"

namespace sheaf {

ModelSpec read_hybrid(ConfigReader& config, const AttentionSpec& attention, const BlockSpec& feed_forward,
                      bool sigmoid_gate) {
  std::vector<std::string> mixers{"full_attention", "linear_attention"};
  if (attention.index.heads > 0) mixers.emplace_back("indexed_attention");
  ModelSpec model = read_decoder(config, attention, feed_forward, mixers);
  model.zero_centered_norms = true;
  model.mtp_layer = model.layers.front();
  const auto count = integer(1, max_count);
  const DeltaSpec delta{
      config.get("linear_num_key_heads", count, "DeltaNet's key heads.", "16"),
      config.get("linear_num_value_heads", count, "A multiple of DeltaNet's key heads.", "32"),
      config.get("linear_key_head_dim", count, "A DeltaNet key head's size.", "128"),
      config.get("linear_value_head_dim", count, "A DeltaNet value head's size.", "128"),
      config.get("linear_conv_kernel_dim", integer(1, 64), "DeltaNet's convolution's width.", "4"),
      sigmoid_gate};
  const Index interval = config.get("full_attention_interval", integer(1),
                                    "Without `layer_types`, every so many layers one has attention.", "4");
  const Value* listed = config.map.find("layer_types");
  const auto types = listed != nullptr ? list_of(plain_text()).read(*listed) : std::vector<std::string>{};
  for (Index layer = 0; layer < std::ssize(model.layers); ++layer) {
    const bool is_due = (layer + 1) % interval == 0;
    const bool attends = types.empty() ? is_due : types[layer] != "linear_attention";
    if (attends != is_due && !config.is_file() && config.map.find("full_attention_interval") != nullptr) {
      config.reject("full_attention_interval", "this disagrees with layer_types ({}); keep one of them",
                    listed->place);
    }
    if (!attends && delta.value_heads % delta.key_heads != 0) {
      config.reject("linear_num_value_heads",
                    "linear_num_key_heads, {}, does not divide linear_num_value_heads, {}", delta.key_heads,
                    delta.value_heads);
    }
    if (!attends) model.layers[layer][0] = delta;
  }
  // Its files carry these two from Qwen3-MoE.
  for (const char* name : {"decoder_sparse_step", "mlp_only_layers"}) config.keys.add_ignored(name);
  read_vision(config.outer, config.folder, model);
  return model;
}

MoeSpec read_hybrid_experts(ConfigReader& config) {
  // transformers would pass over these, and build another model than the config describes.
  const bool has_step = config.get("decoder_sparse_step", integer(1), "", "1") != 1;
  if (!config.get("mlp_only_layers", list_of(integer(0)), "", "[]").empty() || has_step)
    config.reject(has_step ? "decoder_sparse_step" : "mlp_only_layers", "every layer of {} has experts",
                  config.family.model_type);
  const auto width = integer(1, max_width);
  MoeSpec moe{.experts = config.get("num_experts", integer(1, max_experts), "Experts in a layer.")};
  moe.width = config.get("moe_intermediate_size", width, "An expert's width.");
  moe.shared_width =
      config.get("shared_expert_intermediate_size", width, "The shared expert's width.", "512");
  return read_router(config, moe);
}

}  // namespace sheaf
