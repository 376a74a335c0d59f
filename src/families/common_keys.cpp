#include "families/common_keys.hpp"

#include "config/choices.hpp"
#include "families/quantization.hpp"

namespace sheaf {
namespace {

using enum Bound;

void refuse_unsupported(ConfigReader& config) {
  KeyTable& keys = config.keys;
  for (const char* name : {"mlp_bias", "rope_interleaved", "is_encoder_decoder", "add_cross_attention"})
    keys.add_fixed(name, boolean(), "false");
  if (config.defaults.find("use_sliding_window") == nullptr)
    keys.add_fixed("use_sliding_window", boolean(), "false");
  keys.add_fixed("is_causal", boolean(), "true");
  keys.add_fixed("attention_dropout", number(closed, 0), "0");
  const Type<bool> is_silu{"",
                           [](const Value& value) { return value.text == "silu" || value.text == "swish"; }};
  for (const char* name : {"hidden_act", "output_gate_type"}) keys.add_fixed(name, is_silu, "silu");
  keys.add({"pruned_heads", "", "", "", [](const Value& value) {
              if (!value.items.empty()) reject_value(value, "pruned heads are not supported");
            }});
  keys.add({"quantization_config", "", "", "", read_fp8_config});
  keys.add_refused("quantization",
                   "MLX's quantized weights are not supported; use the model's bf16 or fp8 release");
  keys.add_refused("per_layer_config", "layers of different sizes are not supported");
  keys.add_refused("auto_map",
                   "this model brings its own code, which may differ from its model_type; if it "
                   "does not, list auto_map in the deck's model.ignore_config_keys");
}

AttentionSpec read_attention(ConfigReader& config, Index hidden, AttentionSpec attention) {
  const auto count = integer(1, max_count);
  const Index heads = attention.query_heads = config.get("num_attention_heads", count, "Query heads.");
  attention.kv_heads =
      config.find("num_key_value_heads", count, "Divides the query heads; derived, it equals them.")
          .value_or(heads);
  // transformers takes a null for "as many as the query heads", and not for the default.
  if (config.is_file() && config.is_null("num_key_value_heads")) attention.kv_heads = heads;
  if (heads % attention.kv_heads != 0) {
    config.reject("num_key_value_heads", "num_key_value_heads, {}, does not divide num_attention_heads, {}",
                  attention.kv_heads, heads);
  }
  const auto size =
      config.find("head_dim", count, "A head's size; derived, it is the width over the query heads.");
  // GLM's defaults do not divide, and transformers rounds them down.
  const bool is_default = config.defaults.find("hidden_size")->text == std::to_string(hidden) &&
                          config.defaults.find("num_attention_heads")->text == std::to_string(heads);
  if (!size && !is_default && hidden % heads != 0) {
    config.reject("num_attention_heads",
                  "num_attention_heads, {}, does not divide hidden_size, {}; change one or give head_dim",
                  heads, hidden);
  }
  attention.head_size = size.value_or(hidden / heads);

  for (const auto& [name, is_on] : {std::pair{"attn_output_gate", attention.output_gate},
                                    {"use_qk_norm", attention.qk_norm},
                                    {"qkv_bias", attention.qkv_bias},
                                    {"attention_bias", attention.qkv_bias}})
    config.keys.add_fixed(name, boolean(), is_on ? "true" : "false");
  return attention;
}

/// A family has `use_sliding_window` and `max_window_layers` if it has defaults for them.
void read_windows(ConfigReader& config, bool by_layer, ModelSpec& model) {
  const auto has = [&](const char* name) { return config.defaults.find(name) != nullptr; };
  Index window =
      config
          .find("sliding_window", integer(1),
                "A query [sees so many tokens](training.md#sliding-windows); `null` for all.", "none")
          .value_or(0);
  if (config.is_null("sliding_window")) window = 0;
  const bool is_on = !has("use_sliding_window") ||
                     config.get("use_sliding_window", boolean(), "Whether `sliding_window` applies.");
  const Index first = has("max_window_layers")
                          ? config.get("max_window_layers", integer(0),
                                       "Without `layer_types`, the first layers, which have no window.")
                          : 0;
  if (!is_on && !config.is_file() && config.map.find("use_sliding_window") == nullptr &&
      config.map.find("sliding_window") != nullptr)
    config.reject("sliding_window", "this has no effect without use_sliding_window: true");
  if (!is_on) window = 0;

  const Value* listed = config.map.find("layer_types");
  const auto types = listed != nullptr ? list_of(plain_text()).read(*listed) : std::vector<std::string>{};
  // transformers would give such a family's window to every layer, whatever the list says.
  if (window > 0 && listed != nullptr && !by_layer)
    reject_value(*listed, "every layer of a {} model has its sliding_window", config.family.model_type);
  for (Index layer = 0; layer < std::ssize(model.layers); ++layer) {
    if (types.empty() ? layer < first : types[layer] != "sliding_attention") continue;
    if (window == 0 && listed != nullptr)
      reject_value(*listed, "sliding_attention needs a sliding_window{}",
                   is_on ? "" : ", and use_sliding_window: true");
    std::get<AttentionSpec>(model.layers[layer][0]).window = window;
  }
}

}  // namespace

ModelSpec read_layers(ConfigReader& config, const LayerSpec& layer, const std::vector<std::string>& mixers) {
  ModelSpec model;
  model.vocabulary =
      config.get("vocab_size", integer(1, Index{1} << 24), "Rows of the embedding and the head.");
  model.hidden = config.get("hidden_size", integer(1, max_width), "The model's width.");
  const Index layers = config.get("num_hidden_layers", integer(1, max_count), "Layers.");
  const auto types = config.find("layer_types", list_of(one_of(mixers)), "Each layer's mixer.");
  if (types && std::ssize(*types) != layers)
    config.reject("layer_types", "this lists {} layers, but num_hidden_layers is {}", types->size(), layers);
  model.layers.assign(layers, layer);
  // Some files carry a window beside a switch that is off. Without the switch it was meant.
  if (config.map.find("sliding_window") != nullptr && config.defaults.entry("sliding_window") == nullptr &&
      config.map.find("use_sliding_window") == nullptr)
    config.reject("sliding_window", "a {} model has no sliding window", config.family.model_type);
  model.norm_eps = config.get("rms_norm_eps", number(open, 0), "Added to a norm's mean square.", "1e-6");
  model.tied_head = config.get("tie_word_embeddings", boolean(), "The head shares the embedding.", "false");
  model.init_std =
      config.get("initializer_range", number(closed, 0), "The standard deviation of fresh weights.", "0.02");
  // Not transformers' default of 2 for some families, which is "#" in most vocabularies.
  const auto ends = config.get(
      "eos_token_id", list_of(integer(0)),
      "The token that ends a text; the first, if there are several. Without it, the tokenizer's.", "[]");
  if (!ends.empty() && ends.front() < model.vocabulary) model.end_token = ends.front();
  // A shrunken model's file often keeps its original's id, and the model still trains on ids.
  if (!ends.empty() && !model.end_token && !config.is_file())
    config.reject("eos_token_id", "{} is outside the vocabulary of {}", ends.front(), model.vocabulary);
  if (config.outer.find("vision_config") != nullptr)
    model.why_no_vision = fmt::format("a {} model has no vision encoder", config.family.model_type);
  refuse_unsupported(config);
  return model;
}

ModelSpec read_decoder(ConfigReader& config, const AttentionSpec& attention, const BlockSpec& feed_forward,
                       const std::vector<std::string>& mixers) {
  ModelSpec model = read_layers(config, {attention, feed_forward}, mixers);
  const AttentionSpec heads = read_attention(config, model.hidden, attention);
  for (LayerSpec& layer : model.layers) layer[0] = heads;
  if (config.defaults.entry("sliding_window") != nullptr)
    read_windows(config, mixers == full_or_sliding(), model);
  read_rope(config, heads.head_size, model);
  return model;
}

MlpSpec read_mlp(ConfigReader& config) {
  return {config.get("intermediate_size", integer(1, max_width), "A dense MLP's width.")};
}

MoeSpec read_router(ConfigReader& config, MoeSpec moe) {
  moe.top_k = config.get("num_experts_per_tok", integer(1, max_experts), "Experts that a token visits.");
  if (moe.experts > 0 && moe.top_k > moe.experts)
    config.reject("num_experts_per_tok", "num_experts_per_tok, {}, is above num_experts, {}", moe.top_k,
                  moe.experts);
  moe.balance_coefficient =
      config.get("router_aux_loss_coef", number(closed, 0), "The balance loss's coefficient.", "0.001");
  const Value* given = config.map.find("router_aux_loss_coef");
  moe.coefficient_origin = given == nullptr                   ? "the default"
                           : given->key.starts_with("model.") ? "the deck"
                                                              : "config.json";
  moe.z_coefficient = config.get("router_z_loss_coef", number(closed, 0), "The z-loss's coefficient.", "0");
  moe.balance = config.get("router_balance_loss", enumeration<BalanceLoss>(balance_loss_names),
                           "Balance each pack, each document, or the whole step.", "aux_loss");
  return moe;
}

}  // namespace sheaf
