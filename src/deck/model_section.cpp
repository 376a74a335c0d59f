#include "deck/model_section.hpp"

#include <algorithm>

#include "deck/config_keys.hpp"
#include "deck/yaml.hpp"

namespace sheaf {
namespace {

namespace fs = std::filesystem;

/// A config that has been read, with the map that errors point into.
struct Config {
  Family family = Family::llama;
  ConfigSource source = ConfigSource::deck;
  const Value* map = nullptr;
  ConfigKeys keys;
};

struct FolderKeys {
  fs::path folder;
  std::vector<std::string> ignored;
};

void declare_folder_keys(KeyTable& keys, FolderKeys& folder) {
  keys.add_optional("from", folder.folder, file_path(), "fresh weights",
                    "A Hugging Face folder: `config.json` and safetensors files.");
  keys.add("ignore_config_keys", folder.ignored, list_of(plain_text()), "[]",
           "Keys of that `config.json` to pass over, on your word that they change nothing.");
  keys.add(
      {"model_type", model_family().name, "required without `from`", "The family.", [](const Value&) {}});
}

/// Refuses the names that no family has, whatever their values.
void check_names(const Value& map) {
  ConfigKeys config;
  FolderKeys folder;
  KeyTable keys = declare_config_keys(config, Family::qwen3_5_moe, ConfigSource::deck);
  declare_folder_keys(keys, folder);
  keys.add_ignored("text_config");
  KeyTable names;
  for (const Key& key : keys.keys()) names.add({key.name, "", "", key.help, [](const Value&) {}});
  names.read(map);
}

/// Reads one level of a config, and stops at `text_config`.
ConfigKeys read_level(Value map, Family family, ConfigSource source,
                      const std::vector<std::string>& ignored) {
  ConfigKeys config;
  KeyTable keys = declare_config_keys(config, family, source);
  FolderKeys unused;
  declare_folder_keys(keys, unused);
  if (is_hybrid(family)) keys.add_ignored("text_config");
  const bool is_file = source == ConfigSource::file;
  // transformers writes null for every key that it does not use, and keeps its own under an underscore.
  std::erase_if(map.items, [&](const Value& entry) {
    return is_file && (entry.kind == Value::Kind::null || entry.name.starts_with('_') ||
                       std::ranges::find(ignored, entry.name) != ignored.end());
  });
  keys.read(map, is_file ? ". If it changes nothing, list it in the deck's model.ignore_config_keys" : "");
  return config;
}

/// A decoder's key beside `text_config` would have no effect.
void check_wrapper(const Value& wrapper, Family family) {
  ConfigKeys unused;
  const KeyTable keys = declare_config_keys(unused, family, ConfigSource::deck);
  for (const Key& key : keys.keys()) {
    if (key.help.empty() || key.name == "tie_word_embeddings" || key.name == "eos_token_id") continue;
    if (const Value* value = wrapper.find(key.name)) {
      reject_value(*value, "move this into model.text_config, which holds the decoder's keys");
    }
  }
}

/// transformers takes a null for "as many as the query heads" and "no token", and not for the default.
void apply_nulls(Config& config) {
  const auto is_null = [&](const char* name) {
    return config.map->entry(name) != nullptr && config.map->find(name) == nullptr;
  };
  if (config.source != ConfigSource::file) return;
  if (is_null("num_key_value_heads")) config.keys.model.attention.kv_heads = 0;
  if (is_null("eos_token_id")) config.keys.end_tokens.clear();
}

Config read_config(const Value& outer, ConfigSource source, const std::vector<std::string>& ignored) {
  const Value* type = outer.find("model_type");
  if (type == nullptr) {
    // A misspelt `from` or `model_type` is the likely cause, and has the better message.
    if (source == ConfigSource::deck) check_names(outer);
    reject_value(outer, "give model_type, {}{}", model_family().name,
                 source == ConfigSource::deck ? "; or a Hugging Face folder in model.from" : "");
  }
  const Family family = model_family().read(*type);
  Config config{family, source, &outer, read_level(outer, family, source, ignored)};

  if (const Value* inner = outer.find("text_config")) {
    const Value* inner_type = inner->find("model_type");
    if (inner_type != nullptr && model_family().read(*inner_type) != family) {
      reject_value(*inner_type, "this is not the text model of '{}'", type->text);
    }
    if (source == ConfigSource::deck) check_wrapper(outer, family);
    const ConfigKeys wrapper = std::exchange(config.keys, read_level(*inner, family, source, ignored));
    config.map = inner;
    // The wrapper owns the head, so its word counts first.
    if (outer.find("tie_word_embeddings") != nullptr) config.keys.model.tied_head = wrapper.model.tied_head;
    if (config.keys.end_tokens.empty()) config.keys.end_tokens = wrapper.end_tokens;
  }
  apply_nulls(config);
  config.keys.model.model_type = type->text;
  if (has_experts(family)) {
    const char* const origin = source == ConfigSource::deck ? "the deck" : "config.json";
    config.keys.model.moe.coefficient_origin =
        config.map->find("router_aux_loss_coef") != nullptr ? origin : "the default";
  }
  return config;
}

/// Lets the deck's router keys overrule config.json's.
void read_router_keys(const Value& section, Config& config) {
  ConfigKeys asked;
  const KeyTable known = declare_config_keys(asked, config.family, ConfigSource::deck);
  asked.model.moe = config.keys.model.moe;
  for (const std::string& name : router_key_names()) {
    if (const Value* value = section.find(name)) known.find(name)->read(*value);
  }
  if (section.find("router_aux_loss_coef") != nullptr) asked.model.moe.coefficient_origin = "the deck";
  config.keys.model.moe = asked.model.moe;
}

FolderKeys read_folder_keys(const Value& section) {
  check_names(section);
  FolderKeys folder;
  KeyTable keys;
  declare_folder_keys(keys, folder);
  for (const Value& entry : section.items) {
    if (entry.kind == Value::Kind::null || std::ranges::count(router_key_names(), entry.name) > 0) continue;
    const Key* key = keys.find(entry.name);
    if (key == nullptr || entry.name == "model_type") {
      reject_value(entry,
                   "the config.json of model.from decides this; only the router keys may stand beside it");
    }
    key->read(entry);
  }

  std::error_code error;
  const Value& from = section.nearest("from");
  if (!fs::is_directory(folder.folder, error)) {
    reject_value(from, "{} is not a folder; give a downloaded Hugging Face model's", folder.folder.string());
  }
  if (!fs::exists(folder.folder / "config.json", error)) {
    reject_value(from, "{} has no config.json", folder.folder.string());
  }
  return folder;
}

std::vector<MixerKind> mixers(const Config& config) {
  const ConfigKeys& keys = config.keys;
  std::vector<MixerKind> pattern;
  for (Index layer = 1; layer <= keys.layers; ++layer) {
    pattern.push_back(layer % keys.attention_interval == 0 ? MixerKind::attention : MixerKind::delta);
  }
  if (!keys.layer_types) return pattern;
  const Value& types = config.map->nearest("layer_types");
  if (keys.layer_types->size() != pattern.size()) {
    reject_value(types, "this lists {} layers, but num_hidden_layers is {}", keys.layer_types->size(),
                 keys.layers);
  }
  const Value* interval = config.map->find("full_attention_interval");
  if (config.source == ConfigSource::deck && interval != nullptr && *keys.layer_types != pattern) {
    reject_value(*interval, "this disagrees with layer_types ({}); keep one of them", types.place);
  }
  return *keys.layer_types;
}

void finish_experts(Config& config) {
  const ConfigKeys& keys = config.keys;
  const Value& map = *config.map;
  MoeConfig& moe = config.keys.model.moe;
  if (keys.local_experts) {
    if (map.find("num_experts") != nullptr && moe.experts != *keys.local_experts) {
      reject_value(map.nearest("num_local_experts"), "this disagrees with num_experts, {}", moe.experts);
    }
    moe.experts = *keys.local_experts;
  }
  if (moe.experts > 0 && moe.top_k > moe.experts) {
    reject_value(map.nearest("num_experts_per_tok"), "num_experts_per_tok, {}, is above num_experts, {}",
                 moe.top_k, moe.experts);
  }
  for (const Index layer : keys.dense_layers) {
    if (layer >= keys.layers && config.source == ConfigSource::deck) {
      reject_value(map.nearest("mlp_only_layers"), "there is no layer {}; they count from 0", layer);
    }
  }
  if (config.family != Family::qwen3_5_moe) return;
  // transformers would pass over these, and build another model than the config describes.
  if (!moe.renormalize) reject_value(map.nearest("norm_topk_prob"), "Qwen3.5 always scales the weights");
  if (keys.sparse_step != 1 || !keys.dense_layers.empty()) {
    reject_value(map.nearest(keys.sparse_step != 1 ? "decoder_sparse_step" : "mlp_only_layers"),
                 "every layer of qwen3_5_moe has experts");
  }
}

/// In config.json the newer place wins, as in transformers. In a deck the loser would be a lost override.
void check_rope_spellings(const Config& config) {
  const RopeKeys& rope = config.keys.rope;
  const auto check = [&](const char* name, double outer, const std::optional<double>& inner) {
    const Value* value = config.map->find(name);
    if (value != nullptr && inner.value_or(outer) != outer) {
      reject_value(*value, "this disagrees with the {} inside the RoPE map; keep one of them", name);
    }
  };
  for (const RopeParameters& inner : {rope.parameters, rope.scaling}) {
    check("rope_theta", rope.theta, inner.theta);
    check("partial_rotary_factor", rope.partial_factor, inner.partial_factor);
  }
}

void finish_attention(Config& config) {
  const Value& map = *config.map;
  ModelConfig& model = config.keys.model;
  AttentionConfig& attention = model.attention;
  if (attention.kv_heads == 0) attention.kv_heads = attention.query_heads;
  if (attention.query_heads % attention.kv_heads != 0) {
    reject_value(map.nearest("num_key_value_heads"),
                 "num_key_value_heads, {}, does not divide num_attention_heads, {}", attention.kv_heads,
                 attention.query_heads);
  }
  if (attention.head_size == 0) {
    if (model.hidden % attention.query_heads != 0) {
      reject_value(map.nearest("num_attention_heads"),
                   "num_attention_heads, {}, does not divide hidden_size, {}; change one or give head_dim",
                   attention.query_heads, model.hidden);
    }
    attention.head_size = model.hidden / attention.query_heads;
  }
  attention.output_gate = is_hybrid(config.family);
  attention.qk_norm = config.family != Family::llama;
  if (config.source == ConfigSource::deck) check_rope_spellings(config);
  attention.inverse_frequencies =
      inverse_frequencies(config.keys.rope, map, attention.head_size, is_hybrid(config.family));
}

ModelConfig finish_model(Config& config) {
  const ConfigKeys& keys = config.keys;
  ModelConfig& model = config.keys.model;
  finish_attention(config);
  finish_experts(config);
  for (const MixerKind mixer : mixers(config)) {
    const Index layer = std::ssize(model.layers);
    const bool routed = model.moe.experts > 0 && (layer + 1) % keys.sparse_step == 0 &&
                        std::ranges::find(keys.dense_layers, layer) == keys.dense_layers.end();
    model.layers.push_back({mixer, routed});
    if (mixer == MixerKind::delta && model.delta.value_heads % model.delta.key_heads != 0) {
      reject_value(config.map->nearest("linear_num_value_heads"),
                   "linear_num_key_heads, {}, does not divide linear_num_value_heads, {}",
                   model.delta.key_heads, model.delta.value_heads);
    }
  }
  model.zero_centered_norms = is_hybrid(config.family);
  // Shrunken test models often keep an id from their large original, and train on ids alone.
  if (!keys.end_tokens.empty() && keys.end_tokens.front() < model.vocabulary) {
    model.end_token = static_cast<std::int32_t>(keys.end_tokens.front());
  } else if (const Value* id = config.map->find("eos_token_id");
             id != nullptr && !keys.end_tokens.empty() && config.source == ConfigSource::deck) {
    reject_value(*id, "{} is outside the vocabulary of {}", keys.end_tokens.front(), model.vocabulary);
  }
  return model;
}

}  // namespace

void read_model_section(const Value& section, Deck& deck) {
  if (section.kind != Value::Kind::map) {
    reject_value(section, "expected a map such as {{from: FOLDER}}, found {}", section.describe());
  }
  if (section.find("from") == nullptr) {
    Config config = read_config(section, ConfigSource::deck, {});
    if (const Value* ignored = section.find("ignore_config_keys"))
      reject_value(*ignored, "this needs model.from");
    deck.model = finish_model(config);
    return;
  }
  const FolderKeys folder = read_folder_keys(section);
  const Value file = read_yaml_file(folder.folder / "config.json");
  Config config = read_config(file, ConfigSource::file, folder.ignored);
  read_router_keys(section, config);
  deck.model = finish_model(config);
  deck.model_folder = folder.folder;
}

std::string model_key_reference() {
  KeyTable keys;
  FolderKeys folder;
  declare_folder_keys(keys, folder);
  return keys.reference("model") + '\n' + config_key_reference();
}

}  // namespace sheaf
