#include "checkpoint/export_files.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>

#include "data/file.hpp"
#include "data/tokenizer.hpp"
#include "deck/vision_config.hpp"

namespace sheaf {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* byte_end_token = "<|endoftext|>";

/// Weights in any format, or their index. A copy would serve the values from before the run.
bool holds_weights(const fs::path& file) {
  constexpr std::array endings{".safetensors", ".bin", ".pt",  ".pth",  ".ckpt",      ".gguf",  ".h5",
                               ".msgpack",     ".ot",  ".npz", ".onnx", ".onnx_data", ".tflite"};
  return file.string().ends_with(".index.json") ||
         std::ranges::find(endings, file.extension().string()) != endings.end();
}

/// It follows links, of which a download cache is made.
void copy_content(const fs::path& file, const fs::path& folder) {
  const Mapping content(file);
  write_durably(folder / file.filename(), bytes_of(content.data(), content.size()));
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
                            byte_vocabulary - 1, byte_end_token, byte_level, byte_vocabulary_json().dump()));
  write_durably(target / "tokenizer_config.json",
                fmt::format("{{\"tokenizer_class\": \"PreTrainedTokenizerFast\", \"eos_token\": \"{}\"}}\n",
                            byte_end_token));
}

}  // namespace

void copy_source_files(const fs::path& source, const fs::path& target) {
  for (const fs::directory_entry& entry : fs::directory_iterator(source)) {
    const fs::path name = entry.path().filename();
    if (entry.is_regular_file() && !holds_weights(name)) copy_content(entry, target);
    if (entry.is_directory() && name == "additional_chat_templates") {
      make_folders(target / name);
      copy_source_files(entry, target / name);
    }
  }
}

void declare_fp32(const fs::path& target) {
  json config = json::parse(read_file(target / "config.json"));
  const auto declare = [](json& level) {
    for (const char* key : {"dtype", "torch_dtype"}) {
      if (level.contains(key)) level[key] = "float32";
    }
  };
  declare(config);
  for (json& section : config) declare(section);
  write_durably(target / "config.json", config.dump(2) + '\n');
}

void write_tokenizer(const fs::path& tokenizer, const fs::path& target) {
  if (tokenizer.empty()) return write_byte_tokenizer(target);
  write_durably(target / "tokenizer.json", read_file(tokenizer));
  // With a config it is a whole tokenizer, which the rest of the source's must not add to or overrule.
  const bool is_whole = fs::exists(tokenizer_config_of(tokenizer));
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
                           "vocab.json", "merges.txt", "chat_template.jinja", "chat_template.json"}) {
    if (const fs::path file = tokenizer.parent_path() / name; fs::exists(file)) {
      copy_content(file, target);
    } else if (is_whole) {
      fs::remove(target / name);
    }
  }
}

void write_chat_template(const std::string& text, const fs::path& target) {
  write_durably(target / "chat_template.jinja", text);
  fs::remove(target / "chat_template.json");  // transformers' processors would prefer it
}

void write_processor(const RunOrigin& origin, const fs::path& target) {
  const auto setting = [&](const char* key) { return json::parse(origin.fixed.at(key)); };
  const fs::path whole = target / "processor_config.json";
  const fs::path alone = target / "preprocessor_config.json";
  json config = fs::exists(whole) ? json::parse(read_file(whole)) : json::object();
  const bool is_nested = config.contains("image_processor");
  if (!is_nested) config = fs::exists(alone) ? json::parse(read_file(alone)) : json::object();

  json& processor = is_nested ? config["image_processor"] : config;
  // transformers' defaults for these are another model's.
  const VisionConfig defaults;
  processor.emplace("image_processor_type", "Qwen2VLImageProcessor");
  processor.emplace("image_mean", defaults.mean);
  processor.emplace("image_std", defaults.deviation);
  processor["patch_size"] = setting("model.vision_config.patch_size");
  processor["temporal_patch_size"] = setting("model.vision_config.temporal_patch_size");
  processor["merge_size"] = setting("model.vision_config.spatial_merge_size");
  processor["size"] = {{"shortest_edge", setting("data.min_pixels")},
                       {"longest_edge", setting("data.max_pixels")}};
  for (const char* older_name : {"min_pixels", "max_pixels"}) processor.erase(older_name);
  write_durably(is_nested ? whole : alone, config.dump(2) + '\n');
}

void write_fresh_config(const RunOrigin& origin, bool has_vision, const fs::path& target) {
  static const std::map<std::string, std::string> classes{{"llama", "Llama"},
                                                          {"qwen3", "Qwen3"},
                                                          {"qwen3_moe", "Qwen3Moe"},
                                                          {"qwen3_5", "Qwen3_5"},
                                                          {"qwen3_5_moe", "Qwen3_5Moe"}};
  const std::string& family = origin.fixed.at("model.model_type");
  const bool is_hybrid = family.starts_with("qwen3_5");
  json config = json::parse(origin.config);
  json text = config.contains("text_config") ? config["text_config"] : config;
  json wrapper;
  for (const char* key : {"vision_config", "image_token_id", "video_token_id", "vision_start_token_id",
                          "vision_end_token_id"}) {
    if (config.contains(key)) wrapper[key] = config[key];
    text.erase(key);
  }
  text["model_type"] = is_hybrid ? family + "_text" : family;
  // These may follow from other keys, which not every reader of a config knows.
  for (const char* key : {"tie_word_embeddings", "head_dim", "num_key_value_heads"})
    text[key] = json::parse(origin.fixed.at(std::string("model.") + key));
  if (config.contains("eos_token_id")) text.emplace("eos_token_id", config["eos_token_id"]);
  if (origin.tokenizer.empty() && std::stoll(origin.fixed.at("model.vocab_size")) >= byte_vocabulary) {
    text["bos_token_id"] = nullptr;
    text["eos_token_id"] = byte_vocabulary - 1;
  }
  if (has_vision) {
    config = wrapper;
    config["model_type"] = family;
    config["vision_config"]["out_hidden_size"] = json::parse(origin.fixed.at("model.hidden_size"));
    config["tie_word_embeddings"] = text["tie_word_embeddings"];
    config["text_config"] = text;
  } else {
    config = text;
  }
  config["architectures"] =
      json::array({classes.at(family) + (has_vision ? "ForConditionalGeneration" : "ForCausalLM")});
  config.erase("torch_dtype");
  config["dtype"] = "float32";
  write_durably(target / "config.json", config.dump(2) + '\n');
}

}  // namespace sheaf
