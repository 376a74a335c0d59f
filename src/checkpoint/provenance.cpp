#include "checkpoint/provenance.hpp"

#include <nlohmann/json.hpp>

#include "config/yaml.hpp"
#include "deck/rope_changes.hpp"
#include "io/file.hpp"
#include "io/json_object.hpp"
#include "io/unicode.hpp"
#include "tokenizer/tokenizer.hpp"

namespace sheaf {
namespace {

namespace fs = std::filesystem;

/// Encoding the tokens' own texts exercises the merges, the normalizer and the pre-tokenizer.
std::uint64_t digest_of_behaviour(const Tokenizer& tokenizer, Index vocabulary) {
  const std::unique_ptr<Tokenizer::Encoder> encoder = tokenizer.encoder();
  std::vector<std::int32_t> ids = tokenizer.document_frame(0).before;
  std::uint64_t digest = 0;
  for (std::int32_t id = 0; id < vocabulary; ++id) {
    const std::string text = tokenizer.decode({&id, 1});
    digest = checksum_of(text, digest);
    if (find_invalid_utf8(text) == std::string_view::npos) encoder->encode(text, ids);
  }
  return checksum_of(bytes_of(ids.data(), ids.size()), digest);
}

/// Neither bookkeeping, nor a key that a deck may set beside `model.from`.
bool describes_model(const std::string& key) {
  return key.starts_with("model.") && key != "model.from" && key != "model.ignore_config_keys" &&
         key.find(".router_") == std::string::npos && key.find("._") == std::string::npos &&
         !key.ends_with(".transformers_version");
}

bool is_of_rope(std::string_view key) {
  for (const std::string_view section : {"model.", "text_config."}) {
    if (key.starts_with(section)) key.remove_prefix(section.size());
  }
  return is_rope_key(key.substr(0, key.find('.')));
}

/// A JSON file's formatting does not count.
std::uint64_t digest_of_content(const fs::path& file) {
  const std::string text = read_file(file);
  try {
    return checksum_of(parse_json_object(text, file, "config").dump());
  } catch (const InputError&) {
    return checksum_of(text);
  }
}

void check_same_tokenizer(const RunOrigin& origin, const fs::path& file) {
  const auto trained = origin.fixed.find(tokenizer_key);
  if (trained == origin.fixed.end() ||
      digest_of_tokenizer(file, std::stoll(origin.fixed.at("model.vocab_size"))) == trained->second)
    return;
  if (trained->second == "bytes") reject_input("--tokenizer does not apply: this run trained on bytes");
  reject_input("the tokenizer that the run trained with is not at {}; give it with --tokenizer",
               file.empty() ? "a known place" : file.string());
}

void check_same_config(const RunOrigin& origin, const fs::path& file) {
  Settings now;
  add_settings(read_yaml_file(file), "model.", now);
  std::string lines;
  for (const std::string& key : differing_keys(origin.given, now)) {
    // The export has the deck's RoPE keys, whatever the file says.
    const bool is_replaced = !origin.config.empty() && is_of_rope(key);
    if (describes_model(key) && !is_replaced) lines += "\n  " + describe_change(key, origin.given, now);
  }
  if (lines.empty()) return;
  reject_input("{} has changed since the run:{}\nUndo that, or give an unchanged copy with --source.",
               file.string(), lines);
}

}  // namespace

void add_template(const std::string& text, const fs::path& tokenizer, Settings& fixed) {
  fixed[template_key] = fmt::format("a text with digest {:016x}", checksum_of(text));
  const fs::path file = tokenizer_config_of(tokenizer);
  if (std::error_code error; tokenizer.empty() || !fs::is_regular_file(file, error)) return;
  const nlohmann::json config = parse_json_object(read_file(file), file, "config");
  for (const auto& [name, value] : config.items()) {
    if (!name.ends_with("_token") || text.find(name) == std::string::npos) continue;
    fixed[fmt::format("{}'s {}", template_key, name)] =
        (value.contains("content") ? value["content"] : value).dump();
  }
}

void add_implied_keys(RunOrigin& origin, Index data_revision) {
  origin.fixed.insert({{"lora.rank", "0"},
                       {"optimizer.name", "adamw"},
                       {"train.freeze", "not set"},
                       {"data.special_tokens", "[]"}});
  if (data_revision > 0) return;
  if (!origin.chat_template.empty()) add_template(origin.chat_template, {}, origin.fixed);
  // Beside `model.from` the end token is the folder's.
  if (origin.tokenizer.empty() || !origin.source.empty()) return;
  for (const char* key : {"model.text_config.eos_token_id", "model.eos_token_id"}) {
    if (const auto ids = origin.given.find(key); ids != origin.given.end())
      origin.fixed.emplace(end_token_key, ids->second.substr(0, ids->second.find(',')));
  }
  // That version took transformers' default.
  if (const auto type = origin.fixed.find("model.model_type");
      type != origin.fixed.end() && type->second == "llama")
    origin.fixed.emplace(end_token_key, "2");
}

std::string digest_of_tokenizer(const fs::path& file, Index vocabulary) {
  if (std::error_code error; !file.empty() && !fs::is_regular_file(file, error)) return "";
  try {
    const std::uint64_t digest = digest_of_behaviour(*load_tokenizer(file), vocabulary);
    return file.empty() ? "bytes" : fmt::format("a tokenizer with digest {:016x}", digest);
  } catch (const InputError&) {
    // A run on ids may name a tokenizer that Sheaf cannot use.
    return fmt::format("a file with digest {:016x}", digest_of_content(file));
  }
}

Settings digest_companions(const fs::path& source, const fs::path& tokenizer) {
  Settings digests;
  const auto add = [&](const fs::path& folder, const char* name) {
    if (std::error_code error; !folder.empty() && fs::is_regular_file(folder / name, error))
      digests[name] = fmt::format("{:016x}", digest_of_content(folder / name));
  };
  for (const char* name : {"tokenizer_config.json", "chat_template.jinja", "chat_template.json"})
    add(tokenizer.empty() ? tokenizer : fs::absolute(tokenizer).parent_path(), name);
  for (const char* name : {"preprocessor_config.json", "processor_config.json"}) add(source, name);
  return digests;
}

void check_export_inputs(const RunOrigin& origin, const fs::path& source, const fs::path& tokenizer) {
  if (!source.empty()) check_same_config(origin, source / "config.json");
  check_same_tokenizer(origin, tokenizer);
  Settings now = digest_companions(source, tokenizer);
  for (const auto& [name, digest] : origin.companions) {
    if (now[name] == digest) continue;
    reject_input(
        "the model's {} has {} since the run. Restore it, or give an unchanged copy of its folder with "
        "--source or --tokenizer; the export can be edited afterwards",
        name, now[name].empty() ? "gone" : "changed");
  }
}

void check_no_adapter(const fs::path& folder) {
  const fs::path config = folder / "adapter_config.json";
  if (std::error_code error; folder.empty() || !fs::exists(config, error)) return;
  reject_input(
      "{}: transformers adds this adapter to the weights beside it, and Sheaf does not. Name the folder in "
      "lora.from too, or move the adapter's files away to use the base model",
      config.string());
}

std::string describe_change(const std::string& key, const Settings& before, const Settings& now) {
  const auto text = [&](const Settings& settings) {
    constexpr std::size_t longest = 200;
    const std::string value = settings.contains(key) ? settings.at(key) : "not set";
    return value.size() > longest ? value.substr(0, longest) + "..." : value;
  };
  return fmt::format("{} was {}, and is now {}", key, text(before), text(now));
}

}  // namespace sheaf
