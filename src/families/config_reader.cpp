#include "families/config_reader.hpp"

#include <fmt/ranges.h>

#include <algorithm>

namespace sheaf {
namespace {

// clang-format off
/// Keys that say nothing about a text decoder's mathematics.
constexpr std::array harmless_keys{
    // Bookkeeping, and how transformers runs the model.
    "model_type", "architectures", "transformers_version", "transformers.js_config", "name_or_path", "model_name",
    "dtype", "torch_dtype", "mamba_ssm_dtype", "use_cache", "return_dict", "output_attentions",
    "output_hidden_states", "output_router_logits", "chunk_size_feed_forward", "pretraining_tp", "id2label",
    "label2id", "problem_type", "bos_token_id", "pad_token_id", "is_llama_config", "unsloth_fixed", "unsloth_version",
    // These depend on `use_sliding_window`.
    "sliding_window", "max_window_layers",
    // The parts beside the decoder, which are read apart or left out.
    "vision_config", "image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id",
    "language_model_only", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings", "mtp_layer_types",
    "num_nextn_predict_layers", "num_mtp_layers"};

/// Older files carry these, mostly for generation. In a deck `top_k` or `max_length` would mean something else.
constexpr std::array harmless_file_keys{
    "attn_implementation", "experts_implementation", "gradient_checkpointing", "torchscript", "use_bfloat16",
    "tf_legacy_loss", "num_labels", "finetuning_task", "task_specific_params", "tokenizer_class", "prefix",
    "is_decoder", "tie_encoder_decoder", "max_sequence_length", "sep_token_id", "decoder_start_token_id",
    "forced_bos_token_id", "forced_eos_token_id", "max_length", "min_length", "do_sample", "early_stopping",
    "num_beams", "num_beam_groups", "diversity_penalty", "temperature", "top_k", "top_p", "typical_p",
    "repetition_penalty", "length_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size",
    "bad_words_ids", "num_return_sequences", "output_scores", "return_dict_in_generate",
    "remove_invalid_values", "exponential_decay_length_penalty", "suppress_tokens", "begin_suppress_tokens",
    // For DeepSeek's own code. transformers reads none of them.
    "ep_size", "aux_loss_alpha", "seq_aux"};
// clang-format on

KeyTable own_keys(const Family& family) {
  const Value empty{.kind = Value::Kind::map};
  ConfigReader config{family, empty, empty};
  family.describe(config);
  if (!family.text_type.empty()) config.keys.add_ignored("text_config");
  for (const char* name : harmless_keys) config.keys.add_ignored(name);
  return config.keys;
}

/// Another family's key is a mistake in a deck, but only a leftover in a config.json.
KeyTable allowed_keys(const Family& family, bool is_file) {
  KeyTable keys = own_keys(family);
  static const KeyTable all = all_config_keys();
  for (const Key& key : all.keys()) {
    if (keys.find(key.name) != nullptr || key.name == "text_config") continue;
    is_file ? keys.add_ignored(key.name)
            : keys.add_refused(key.name, fmt::format("a {} model has no such key", family.model_type));
  }
  if (is_file) {
    for (const char* name : harmless_file_keys) keys.add_ignored(name);
  }
  return keys;
}

void check_keys(const Family& family, const Value& outer, const Value* inner, bool is_file) {
  const KeyTable keys = allowed_keys(family, is_file);
  std::vector<std::string> unknown;
  for (const Value* level : {&outer, inner}) {
    if (level == nullptr) continue;
    // transformers writes null for every key that it does not use, and keeps its own under an underscore.
    Value map = *level;
    std::erase_if(map.items, [&](const Value& entry) {
      return entry.name.starts_with('_') || (is_file && entry.kind == Value::Kind::null);
    });
    keys.read(map, unknown);
  }
  reject_unknown(unknown,
                 is_file ? "\nList those that change nothing in the deck's model.ignore_config_keys" : "");
  for (const Value* level : {&outer, inner}) {
    if (const Value* value = level != nullptr && !is_file ? level->find("quantization_config") : nullptr)
      reject_value(*value, "fresh weights are not quantized; to compute in fp8, set precision");
  }
  if (inner == nullptr) return;
  if (const Value* type = inner->find("model_type");
      type != nullptr && &family_of(model_types().read(*type)) != &family)
    reject_value(*type, "this is not the text model of '{}'", family.model_type);
  for (const Key& key : keys.keys()) {
    if (is_file || key.help.empty() || key.name == "tie_word_embeddings" || key.name == "eos_token_id")
      continue;
    if (const Value* value = outer.find(key.name))
      reject_value(*value, "move this into model.text_config, which holds the decoder's keys");
  }
}

}  // namespace

std::optional<Value> ConfigReader::look_up(Key key, const char* fallback) {
  // A nested map of defaults counts as a whole or not at all, which its reader decides.
  if (const Value* own = defaults.find(key.name); own != nullptr && own->name == key.name)
    fallback = own->text.c_str();
  if (fallback != nullptr) key.fallback = fmt::format("`{}`", fallback);
  keys.add(key);
  const Value* given = map.find(key.name);
  for (const auto& [name, alias] : family.key_aliases) {
    if (name != key.name) continue;
    keys.add({alias, key.type, key.fallback, "Another name of `" + name + "`."});
    const Value* other = map.find(alias);
    if (given != nullptr && other != nullptr && given->text != other->text)
      reject_value(*other, "this disagrees with {}, {}", name, given->text);
    if (other != nullptr) given = other;
  }
  if (given != nullptr) return *given;
  return fallback != nullptr ? std::optional(parse_value(fallback, "a default")) : std::nullopt;
}

Type<std::string> model_types() {
  std::vector<std::string> names;
  for (const Family& family : families()) {
    names.push_back(family.model_type);
    for (const std::string& other : {family.text_type, family.other_type}) {
      if (!other.empty()) names.push_back(other);
    }
  }
  return {one_of(names).name, [names](const Value& value) {
            if (std::ranges::count(names, value.text) > 0) return value.text;
            reject_value(value, "the architecture {} is not supported; Sheaf has {}", value.describe(),
                         fmt::join(names, ", "));
          }};
}

ModelSpec read_config(const Value& config, const std::filesystem::path& folder,
                      const std::vector<Value>& overrides) {
  const Value* type = config.find("model_type");
  if (type == nullptr) {
    reject_value(config, "give model_type, {}{}", model_types().name,
                 folder.empty() ? "; or a Hugging Face folder in model.from" : "");
  }
  const Family& family = family_of(model_types().read(*type));
  const Value* inner = family.text_type.empty() ? nullptr : config.find("text_config");
  check_keys(family, config, inner, !folder.empty());
  allowed_keys(family, false).read({.kind = Value::Kind::map, .items = overrides});

  // Of two entries of a name, the first counts. The wrapper owns the head, so its word on that comes first.
  Value decoder = inner != nullptr ? *inner : config;
  std::erase_if(decoder.items, [&](const Value& entry) {
    return !folder.empty() && std::ranges::count(family.deck_keys, entry.name) > 0;
  });
  const auto put_first = [&](const Value* entry) {
    if (entry != nullptr) decoder.items.insert(decoder.items.begin(), *entry);
  };
  for (const Value& entry : overrides) put_first(&entry);
  put_first(config.find("tie_word_embeddings"));
  if (decoder.find("eos_token_id") == nullptr) put_first(config.find("eos_token_id"));

  ConfigReader reader{family, config, decoder, folder};
  ModelSpec model = family.describe(reader);
  model.model_type = family.model_type;
  return model;
}

KeyTable all_config_keys() {
  // By a key's name, type and help, and then by its default.
  std::map<std::array<std::string, 3>, std::map<std::string, std::vector<std::string>>> owners;
  for (const Family& family : families()) {
    for (const KeyTable keys = own_keys(family); const Key& key : keys.keys())
      owners[{key.name, key.type, key.help}][key.fallback].push_back(family.model_type);
  }
  KeyTable all;
  for (const auto& [key, groups] : owners) {
    std::vector<std::string> defaults;
    for (const auto& [text, names] : groups) {
      const bool is_common = names.size() == families().size();
      defaults.push_back(is_common ? text : fmt::format("{}: {}", fmt::join(names, ", "), text));
    }
    all.add({key[0], key[1], fmt::format("{}", fmt::join(defaults, "; ")), key[2]});
  }
  return all;
}

}  // namespace sheaf
