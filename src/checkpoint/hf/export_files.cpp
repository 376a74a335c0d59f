#include "checkpoint/hf/export_files.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "checkpoint/provenance.hpp"
#include "data/stops.hpp"
#include "deck/rope_changes.hpp"
#include "families/config_reader.hpp"
#include "io/file.hpp"
#include "io/json_object.hpp"

namespace sheaf {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr Index byte_vocabulary = 257;
constexpr const char* end_of_text = "<|endoftext|>";
constexpr const char* more_templates = "additional_chat_templates";

// A model's folder often holds private files too, so only these are copied.
// clang-format off
constexpr std::array model_files{
    "config.json", "generation_config.json", "preprocessor_config.json", "video_preprocessor_config.json",
    "processor_config.json", "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt", "USE_POLICY.md"};
constexpr std::array tokenizer_files{
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
    "merges.txt", "tokenizer.model", "chat_template.jinja", "chat_template.json"};
// clang-format on

/// The file to copy, by its name in the export.
using Copies = std::map<std::string, fs::path>;

void add_copies(const fs::path& folder, std::span<const char* const> names, Copies& copies) {
  for (const char* name : names) {
    if (fs::is_regular_file(folder / name)) copies[name] = folder / name;
  }
}

void add_tokenizer_copies(const fs::path& folder, Copies& copies) {
  add_copies(folder, tokenizer_files, copies);
  std::error_code absent;
  for (const fs::path& file : fs::directory_iterator(folder / more_templates, absent)) {
    if (file.extension() == ".jinja" && fs::is_regular_file(file))
      copies[more_templates / file.filename()] = file;
  }
}

Copies files_to_copy(const ExportInputs& inputs) {
  Copies copies;
  if (!inputs.source.empty()) {
    add_copies(inputs.source, model_files, copies);
    // Multi-token weights under names that Sheaf does not read, so that no run has trained them.
    for (const fs::path& file : fs::directory_iterator(inputs.source)) {
      const bool is_mtp =
          file.extension() == ".safetensors" && file.stem().string().find("mtp") != std::string::npos;
      if (is_mtp && !inputs.has_mtp && fs::is_regular_file(file)) copies[file.filename()] = file;
    }
    // Another tokenizer with a config is whole, and the source's files must not add to it or overrule it.
    if (!inputs.tokenizer.empty() && !fs::exists(tokenizer_config_of(inputs.tokenizer)))
      add_tokenizer_copies(inputs.source, copies);
  }
  if (!inputs.tokenizer.empty()) {
    add_tokenizer_copies(inputs.tokenizer.parent_path(), copies);
    if (fs::exists(inputs.tokenizer)) copies["tokenizer.json"] = inputs.tokenizer;
  }
  if (!inputs.origin.chat_template.empty())
    std::erase_if(copies,
                  [](const auto& copy) { return copy.first.find("chat_template") != std::string::npos; });
  return copies;
}

/// It follows links, of which a download cache is made. Nobody may read the copy who may not read the file.
void copy_content(const fs::path& file, const fs::path& target) {
  const Mapping content(file);
  make_folders(target.parent_path());
  DurableFile copy(target);
  fs::permissions(target,
                  fs::status(target).permissions() & (fs::status(file).permissions() | fs::perms::owner_all));
  copy.append(bytes_of(content.data(), content.size()));
  copy.close();
}

json read_json(const fs::path& file) {
  return fs::exists(file) ? parse_json_object(read_file(file), file.filename(), "config") : json::object();
}

/// A file keeps its bytes unless `edit` changes a value.
void edit_json(const fs::path& file, const std::function<void(json&)>& edit) {
  const json before = read_json(file);
  json after = before;
  edit(after);
  if (after != before) write_durably(file, after.dump(2) + '\n');
}

json fixed(const RunOrigin& origin, const std::string& key) { return json::parse(origin.fixed.at(key)); }

json& decoder_of(json& config) {
  return config.value("text_config", json()).is_object() ? config["text_config"] : config;
}

/// The character that stands for each byte in a byte-level vocabulary.
json byte_vocabulary_json() {
  json vocabulary;
  int unprintable = 0;
  for (int byte = 0; byte < 256; ++byte) {
    const bool prints = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
    const int code = prints ? byte : 256 + unprintable++;
    vocabulary[json::parse(fmt::format(R"("\u{:04x}")", code)).get<std::string>()] = byte;
  }
  return vocabulary;
}

void write_byte_tokenizer(const fs::path& target) {
  constexpr const char* byte_level =
      R"({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true})";
  write_durably(target / "tokenizer.json",
                fmt::format(R"({{
  "version": "1.0",
  "added_tokens": [{{"id": {0}, "content": "{1}", "single_word": false, "lstrip": false, "rstrip": false,
                    "normalized": false, "special": true}}],
  "normalizer": null,
  "pre_tokenizer": {2},
  "post_processor": null,
  "decoder": {2},
  "model": {{"type": "BPE", "vocab": {3}, "merges": []}}
}}
)",
                            byte_vocabulary - 1, end_of_text, byte_level, byte_vocabulary_json().dump()));
}

/// Whether transformers' tokenizer class for Qwen2, or else for Qwen3.5, splits text as this file does.
bool splits_as_qwen(json file, bool is_qwen2) {
  const std::string pattern = fmt::format(
      R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{}+|\p{{N}}| ?[^\s\p{{L}}{}\p{{N}}]+[\r\n]*|)"
      R"(\s*[\r\n]+|\s+(?!\S)|\s+)",
      is_qwen2 ? R"(\p{L})" : R"([\p{L}\p{M}])", is_qwen2 ? "" : R"(\p{M})");
  json& steps = file["pre_tokenizer"]["pretokenizers"];
  return file["normalizer"]["type"] == "NFC" && file["model"]["ignore_merges"] != true && steps.size() == 2 &&
         steps[0]["pattern"]["Regex"] == pattern && steps[0]["behavior"] == "Isolated" &&
         steps[1]["use_regex"] == false && steps[1]["add_prefix_space"] == false;
}

/// Sheaf reads tokenizer.json as it is, and so does transformers' generic class. Its named classes keep only
/// the vocabulary, and build a normalizer and a pre-tokenizer of their own. For Qwen2 and Qwen3.5,
/// AutoTokenizer puts Qwen's class in place of any that the config names, but an empty name gets the generic
/// one.
void pin_tokenizer(const std::string& model_type, const std::string& end_token, const fs::path& target) {
  json file = json::parse(read_file(target / "tokenizer.json"));
  std::set<std::string> added;
  for (const json& token : file["added_tokens"]) added.insert(token.at("content").get<std::string>());
  const bool is_overruled = (model_type == "qwen2" || model_type.starts_with("qwen3_5")) &&
                            !splits_as_qwen(std::move(file), model_type == "qwen2");
  edit_json(target / "tokenizer_config.json", [&](json& config) {
    for (const char* key : {"auto_map", "trust_remote_code"}) config.erase(key);
    config["tokenizer_class"] = is_overruled ? "" : "PreTrainedTokenizerFast";
    // In transformers 4 that class adds token types, which these models refuse.
    config.emplace("model_input_names", json::array({"input_ids", "attention_mask"}));
    // A token that a config or a class names is added, and then splits the text.
    config.emplace("eos_token", added.contains(end_token) ? json(end_token) : json());
    for (const char* key : {"unk_token", "pad_token"}) {
      if (!added.contains(end_of_text)) config.emplace(key, nullptr);
    }
    // transformers writes its default as an integer of 31 digits.
    if (config.value("model_max_length", json()).is_number_float()) config.erase("model_max_length");
  });
}

void write_stops(const Stops& stops, const Frame& frame, const ExportInputs& inputs, const fs::path& target) {
  const auto as_list = [](const json& ids) { return ids.is_array() ? ids : json::array({ids}); };
  json decoder;
  edit_json(target / "config.json", [&](json& config) {
    json& level = decoder_of(config);
    const json ends = as_list(level.value("eos_token_id", config.value("eos_token_id", json())));
    // An n-gram table hashes with the config's own.
    const bool may_change = !inputs.origin.fixed.contains("model.ngram_size");
    if (may_change && (ends.empty() || ends.front() != stops.tokens.front()))
      level["eos_token_id"] = stops.tokens.front();
    if (inputs.source.empty() && !frame.before.empty()) level["bos_token_id"] = frame.before.front();
    decoder = level;
  });
  // Once this file exists, transformers takes no token from config.json.
  edit_json(target / "generation_config.json", [&](json& config) {
    for (const char* key : {"bos_token_id", "pad_token_id"}) {
      if (!config.contains("eos_token_id") && !decoder[key].is_null()) config.emplace(key, decoder[key]);
    }
    if (!std::ranges::is_permutation(as_list(config["eos_token_id"]), json(stops.tokens)))
      config["eos_token_id"] = stops.tokens;
    if (stops.text.empty()) return;
    json& texts = config["stop_strings"];
    texts = texts.is_null() ? json::array() : as_list(texts);
    if (std::ranges::count(texts, json(stops.text)) == 0) texts.push_back(stops.text);
  });
}

/// Writes the deck's special tokens, and what a tokenizer's class does, into the copy of its tokenizer.json.
void rewrite_tokenizer(const ExportInputs& inputs, const fs::path& target) {
  const std::string text = rewritten_tokenizer(inputs.tokenizer, fixed(inputs.origin, "data.special_tokens"));
  if (text.empty()) return;
  write_durably(target / "tokenizer.json", text);
  // Some readers take the added tokens from this list alone.
  edit_json(target / "tokenizer_config.json", [&](json& config) {
    if (!config.contains("added_tokens_decoder")) return;
    for (const json file = json::parse(text); json token : file.at("added_tokens")) {
      const std::string id = token.at("id").dump();
      token.erase("id");
      config["added_tokens_decoder"].emplace(id, token);
    }
  });
}

/// Makes transformers tokenize and stop as the run does, with the files that `target` holds by now.
void match_tokenizer(const ExportInputs& inputs, const fs::path& target, const Log& log) {
  DataKeys keys;
  if (!inputs.tokenizer.empty()) keys.tokenizer = target / "tokenizer.json";
  if (!inputs.origin.chat_template.empty()) keys.chat_template = target / "chat_template.jinja";
  std::unique_ptr<Tokenizer> tokenizer;
  Settings values = inputs.origin.given;
  if (const auto end = inputs.origin.fixed.find(end_token_key); end != inputs.origin.fixed.end())
    values.emplace("model.eos_token_id", end->second);
  Stops stops;
  try {
    if (!inputs.tokenizer.empty()) rewrite_tokenizer(inputs, target);
    tokenizer = load_tokenizer(keys.tokenizer);
    stops = find_stops(keys, *tokenizer, values, target, fixed(inputs.origin, "model.vocab_size"));
  } catch (const InputError& error) {
    // Then the run was on ids, which need no tokenizer.
    return log(fmt::format("the tokenizer and the end tokens stay as they are: {}", error.what()));
  }
  pin_tokenizer(inputs.origin.fixed.at("model.model_type"),
                keys.tokenizer.empty() ? end_of_text : tokenizer->decode(std::span(stops.tokens).first(1)),
                target);
  write_stops(stops, tokenizer->document_frame(stops.tokens.front()), inputs, target);
  log(fmt::format("generation stops at eos_token_id {}", fmt::join(stops.tokens, ", ")));
  if (!stops.text.empty())
    log(fmt::format("and at the text {}, for which transformers' generate needs tokenizer=",
                    json_string(stops.text)));
}

/// The run's limits on an image's area count only if the deck gave them. The default is the pack's limit.
void write_processor(const RunOrigin& origin, const fs::path& target) {
  const bool is_nested = read_json(target / "processor_config.json").contains("image_processor");
  edit_json(target / (is_nested ? "processor_config.json" : "preprocessor_config.json"), [&](json& config) {
    json& processor = is_nested ? config["image_processor"] : config;
    // transformers' defaults for these are another model's.
    const VisionSpec defaults;
    processor.emplace("image_processor_type", "Qwen2VLImageProcessor");
    processor.emplace("image_mean", defaults.mean);
    processor.emplace("image_std", defaults.deviation);
    processor["patch_size"] = fixed(origin, "model.vision_config.patch_size");
    processor["temporal_patch_size"] = fixed(origin, "model.vision_config.temporal_patch_size");
    processor["merge_size"] = fixed(origin, "model.vision_config.spatial_merge_size");
    const auto limit = [&](const std::string& name, const char* edge, Index otherwise) -> Index {
      const json older = processor[name];
      processor.erase(name);
      if (origin.given.contains("data." + name)) return fixed(origin, "data." + name);
      const json& own = older.is_null() ? processor["size"][edge] : older;
      return own.is_null() ? otherwise : own.get<Index>();
    };
    const Index most = limit("max_pixels", "longest_edge", defaults.max_pixels);
    const Index least = limit("min_pixels", "shortest_edge", defaults.min_pixels);
    processor["size"] = {{"shortest_edge", std::min(least, most)}, {"longest_edge", most}};
  });
}

json fresh_config(const RunOrigin& origin, bool has_vision) {
  const Family& family = family_of(origin.fixed.at("model.model_type"));
  json config = json::parse(origin.config);
  json text = decoder_of(config);
  json wrapper;
  for (const char* key : {"vision_config", "image_token_id", "video_token_id", "vision_start_token_id",
                          "vision_end_token_id"}) {
    if (config.contains(key)) wrapper[key] = config[key];
    text.erase(key);
  }
  text["model_type"] = family.text_type.empty() ? family.model_type : family.text_type;
  // These may follow from other keys, which not every reader of a config knows.
  for (const std::string key : {"tie_word_embeddings", "head_dim", "num_key_value_heads"}) {
    if (origin.fixed.contains("model." + key)) text[key] = fixed(origin, "model." + key);
  }
  for (const auto& [key, alias] : family.key_aliases) {
    if (text.contains(alias)) text.emplace(key, text[alias]);
    text.erase(alias);
  }
  // transformers refuses an integer for a float.
  for (const KeyTable keys = all_config_keys(); const Key& key : keys.keys()) {
    if (key.type.starts_with("a number") && text.value(key.name, json()).is_number())
      text[key.name] = text[key.name].get<double>();
  }
  // A null keeps transformers from its own default.
  for (const char* key : {"bos_token_id", "eos_token_id"}) text.emplace(key, config.value(key, json()));
  if (has_vision) {
    config = wrapper;
    config["model_type"] = family.model_type;
    config["vision_config"]["out_hidden_size"] = fixed(origin, "model.hidden_size");
    config["tie_word_embeddings"] = text["tie_word_embeddings"];
    config["text_config"] = text;
  } else {
    config = text;
  }
  config["architectures"] =
      json::array({family.architecture + (has_vision ? "ForConditionalGeneration" : "ForCausalLM")});
  config["dtype"] = "float32";
  return config;
}

/// Where the run's model is not that of its source's config.
void declare_changes(const RunOrigin& origin, json& config) {
  const Family& family = family_of(origin.fixed.at("model.model_type"));
  if (!family.other_type.empty()) config["model_type"] = family.model_type;
  json& decoder = decoder_of(config);
  for (json* level : {&config, &decoder}) {
    level->erase("quantization_config");
    if (origin.fixed.contains("model.new_tokens") && (level == &decoder || level->contains("vocab_size")))
      (*level)["vocab_size"] = fixed(origin, "model.vocab_size");
  }
  if (origin.source.empty() || origin.config.empty()) return;
  for (const char* key : rope_keys) decoder.erase(key);
  decoder.update(json::parse(origin.config));
  // transformers' YaRN fails on Mixtral's default of none.
  if (origin.fixed.contains("model.head_dim")) decoder["head_dim"] = fixed(origin, "model.head_dim");
}

/// transformers converts the weights to the config's type.
void declare_fp32(json& config) {
  const auto declare = [](json& level) {
    for (const char* key : {"dtype", "torch_dtype"}) {
      if (level.contains(key)) level[key] = "float32";
    }
  };
  declare(config);
  for (json& section : config) declare(section);
}

}  // namespace

void write_export_files(const ExportInputs& inputs, const fs::path& target, const Log& log) {
  const RunOrigin& origin = inputs.origin;
  std::vector<std::string> names;
  for (const auto& [name, file] : files_to_copy(inputs)) {
    copy_content(file, target / name);
    if (!inputs.is_adapter || name != "config.json") names.push_back(json_string(name));
  }
  if (!names.empty()) log(fmt::format("copied, and no other file: {}", fmt::join(names, ", ")));

  edit_json(target / "config.json", [&](json& config) {
    if (inputs.source.empty()) config = fresh_config(origin, inputs.has_vision);
    declare_changes(origin, config);
    if (inputs.source.empty() || inputs.fp32) declare_fp32(config);
    config.erase("auto_map");         // the run did not use the model's own code, and the export has none
    config.erase("tokenizer_class");  // it would stand in for an empty one in tokenizer_config.json
  });
  if (inputs.has_vision) write_processor(origin, target);
  if (!origin.chat_template.empty()) write_durably(target / "chat_template.jinja", origin.chat_template);
  if (inputs.tokenizer.empty() && fixed(origin, "model.vocab_size") >= byte_vocabulary)
    write_byte_tokenizer(target);
  if (fs::exists(target / "tokenizer.json")) match_tokenizer(inputs, target, log);
  // With this file, transformers would look for a whole model here.
  if (inputs.is_adapter) fs::remove(target / "config.json");
}

}  // namespace sheaf
