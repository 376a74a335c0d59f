#include "train/origin.hpp"

#include <algorithm>

#include "chat/model_template.hpp"
#include "checkpoint/hf/adapter_folder.hpp"
#include "checkpoint/provenance.hpp"
#include "config/yaml.hpp"
#include "data/record_error.hpp"
#include "io/file_digest.hpp"
#include "tokenizer/tokenizer.hpp"
#include "train/inputs.hpp"

namespace sheaf {
namespace {

using Keys = std::vector<std::string>;

constexpr const char* source_key = "model.from";
constexpr const char* init_key = "train.init_from";
constexpr const char* adapter_key = "lora.from's content";
constexpr const char* data_key = "data.train";
// Early checkpoints lack these two.
constexpr const char* tokens_key = "data.train's content";
constexpr const char* images_key = "data.train's set of images";

bool has(const Keys& keys, const std::string& key) { return std::ranges::find(keys, key) != keys.end(); }

/// The fixed keys that differ. One that a side lacks, as an older checkpoint may, cannot be compared.
Keys misfits(const RunOrigin& before, const RunOrigin& now) {
  Keys keys = differing_keys(before.fixed, now.fixed);
  std::erase_if(keys, [&](auto& key) { return !before.fixed.contains(key) || !now.fixed.contains(key); });
  // A run may go on without naming its first adapter, but never with one that it did not have.
  if (now.fixed.contains(adapter_key) && !before.fixed.contains(adapter_key)) keys.emplace_back(adapter_key);
  return keys;
}

/// Spelling out a default, or a path in full, changes nothing.
Keys changed_keys(const RunOrigin& before, const RunOrigin& now) {
  Keys keys = differing_keys(before.given, now.given);
  if (before.resolved.empty()) return keys;
  const Keys in_effect = differing_keys(before.resolved, now.resolved);
  std::erase_if(keys, [&](auto& key) { return now.resolved.contains(key) && !has(in_effect, key); });
  return keys;
}

void refuse_any(const Keys& keys, const Checkpoint& checkpoint, const RunOrigin& now,
                std::string_view advice) {
  if (keys.empty()) return;
  const RunOrigin& before = checkpoint.manifest.origin;
  std::string lines;
  for (const std::string& key : keys) lines += "\n  " + describe_change(key, before.fixed, now.fixed);
  // Also list changed keys of the same section, which may be why a digest differs.
  for (const std::string& key : differing_keys(before.given, now.given)) {
    const bool is_near = std::ranges::any_of(
        keys, [&](const std::string& other) { return key.starts_with(other.substr(0, other.find('.'))); });
    const bool is_digest = key == data_key || key == source_key || key == tokenizer_key;
    if (is_near && (is_digest || !now.fixed.contains(key)))
      lines += "\n  " + describe_change(key, before.given, now.given);
  }
  reject_input("the deck does not fit the checkpoint {}:{}\n{}", checkpoint.folder.string(), lines, advice);
}

/// Bytes are also the default of a run on ids, which may name its tokenizer later. The end token tells them
/// apart.
bool is_in_bytes(const Corpus& corpus) {
  const std::int32_t end_token = load_tokenizer({})->document_frame({}).after.back();
  const auto has_end_token = [&](Index document) {
    std::int32_t token = 0;
    std::int32_t target = 0;
    if (const Index length = corpus.length(document); length > 0)
      corpus.read(document, length - 1, {&token, 1}, {&target, 1});
    return token == end_token;
  };
  try {
    return corpus.documents() > 0 && has_end_token(0) && has_end_token(corpus.documents() - 1);
  } catch (const RecordError&) {
    return false;
  }
}

void add_tokenizer(const Deck& deck, const Corpus* corpus, Settings& fixed) {
  if (deck.data.tokenizer.empty() && corpus != nullptr && !is_in_bytes(*corpus)) return;
  const std::string digest = digest_of_tokenizer(deck.data.tokenizer, deck.model.vocabulary);
  if (!digest.empty()) fixed[tokenizer_key] = digest;
}

bool is_markup(const std::string& key) { return key == end_token_key || key.starts_with(template_key); }

/// A deck for ids or plain text need not have both. Whatever needs one reports that it is missing.
void add_markup(const Deck& deck, Settings& fixed) {
  const auto if_there = [](const auto& add) {
    try {
      add();
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch)
    }
  };
  const std::filesystem::path& tokenizer = deck.data.tokenizer;
  if_there([&] { add_template(chat::template_text(deck.data), tokenizer, fixed); });
  if (tokenizer.empty()) return;
  if_there([&] {
    const auto named = deck.model.end_token;
    fixed[end_token_key] =
        std::to_string(named ? *named : load_tokenizer(tokenizer)->document_frame({}).after.back());
  });
}

void add_adapter(const Deck& deck, Settings& fixed) {
  if (std::error_code error; !deck.lora.from.empty() && exists(deck.lora.from / adapter_weights_file, error))
    fixed[adapter_key] =
        fmt::format("digest {:016x}", digest_of_file(deck.lora.from / adapter_weights_file, deck.data.cache));
}

void add_source(World& world, const Deck& deck, Settings& fixed) {
  add_adapter(deck, fixed);
  const std::string source =
      deck.model_folder.empty()
          ? "fresh weights"
          : world.gather_text(world.rank() == 0 ? digest_of_weights(deck.model_folder) : "").front();
  if (!source.empty()) fixed[source_key] = source;
}

/// By their names in `RunOrigin::choices`.
constexpr std::array recorded_counts{std::pair{"packs_per_pass", &Sizes::packs},
                                     std::pair{"encoder_eighths", &Sizes::chunk_eighths},
                                     std::pair{"recomputed_blocks", &Sizes::recomputed}};

bool bears_on_sizes(const std::string& key) {
  constexpr std::array starts{
      "parallel.", "packing.",  "vision.recompute", "vision.chunk_patches", "mdp",
      "backend",   "precision", "train.packs_per_", "train.recompute",      "optimizer.moments"};
  return key != "parallel.timeout" &&
         std::ranges::any_of(starts, [&](const char* start) { return key.starts_with(start); });
}

/// These say where a job writes and when it leaves off, and nothing about the run.
bool is_of_job(const std::string& key) {
  return key == "output.dir" || key == "train.stop_after" || key == "train.max_minutes";
}

/// The run has nothing left to apply a change to, so a sweep in one folder would report one result many
/// times.
void check_same_settings(const Checkpoint& checkpoint, const RunOrigin& now) {
  const RunOrigin& before = checkpoint.manifest.origin;
  std::string lines;
  for (const std::string& key : changed_keys(before, now)) {
    // `fixed` has compared the content of a file, and any spelling of a value.
    const bool is_compared = key == "data.train.path" || key == "lora.from" ||
                             (before.fixed.contains(key) && now.fixed.contains(key));
    const bool is_decided = is_compared && key != "train.mtp_weight";
    if (!is_of_job(key) && !is_decided) lines += "\n  " + describe_change(key, before.given, now.given);
  }
  if (lines.empty()) return;
  reject_input(
      "the run in {} has no step left to take after step {}, and it had other settings:{}\nGive another "
      "output.dir to train with these, or raise the run's length or train.stop_after to train on with them.",
      checkpoint.folder.parent_path().parent_path().string(), checkpoint.manifest.state.step(), lines);
}

}  // namespace

bool is_of_phase(std::string_view key) {
  return decides_packs(key) || key == images_key || key == "model.rope_parameters";
}

bool decides_packs(std::string_view key) {
  return key == data_key || key == tokens_key || key.starts_with("data.synthetic") ||
         key.starts_with("packing.");
}

RunOrigin origin_of(World& world, const Deck& deck, const Corpus& corpus) {
  RunOrigin origin{deck.values, fixed_settings(deck), deck.model_folder, deck.own_config,
                   deck.data.tokenizer};
  add_settings(parse_yaml(deck.resolved, "the resolved deck"), "", origin.resolved);
  origin.companions = digest_companions(deck.model_folder, deck.data.tokenizer);
  add_source(world, deck, origin.fixed);
  if (!deck.data.synthetic) {
    add_tokenizer(deck, &corpus, origin.fixed);
    add_markup(deck, origin.fixed);
    origin.fixed[data_key] =
        fmt::format("{} documents with digest {:016x}", corpus.documents(), digest_of(corpus));
    const ContentDigest content = corpus.content();
    origin.fixed[tokens_key] = fmt::format("digest {:016x}", content.tokens);
    if (content.images != 0) origin.fixed[images_key] = fmt::format("digest {:016x}", content.images);
  }
  if (!deck.data.chat_template.empty()) origin.chat_template = chat::template_text(deck.data);
  return origin;
}

void check_same_model(const Checkpoint& checkpoint, const Deck& deck, const Corpus* corpus) {
  RunOrigin now{deck.values, fixed_settings(deck)};
  add_adapter(deck, now.fixed);
  const RunOrigin& before = checkpoint.manifest.origin;
  const bool has_adapter = before.fixed.at("lora.rank") != "0";
  std::erase_if(now.fixed, [&](const auto& entry) {
    return !entry.first.starts_with("model.") && entry.first != "data.special_tokens" &&
           !(has_adapter && entry.first.starts_with("lora."));
  });
  refuse_any(misfits(before, now), checkpoint, now,
             has_adapter
                 ? "Give the run's model and lora keys, or export the run and name the export in model.from."
                 : "Give the model that the run trained, or another run's folder.");
  add_tokenizer(deck, corpus, now.fixed);
  if (misfits(before, now).empty()) return;
  reject_input(
      "the deck does not fit the checkpoint {}:\n  {}\nSet data.tokenizer to the run's, which was {}. To go "
      "on with another one, export the run and name the export in model.from.",
      checkpoint.folder.string(), describe_change(tokenizer_key, before.fixed, now.fixed),
      before.tokenizer.empty() ? "`bytes`" : before.tokenizer.string());
}

void check_same_markup(const Checkpoint& checkpoint, const Deck& deck, bool is_new_run) {
  const RunOrigin& before = checkpoint.manifest.origin;
  RunOrigin now;
  add_markup(deck, now.fixed);
  for (const std::string& key : misfits(before, now)) {
    const bool is_end = key == end_token_key;
    if (is_new_run && (!is_end || deck.model.end_token)) continue;
    std::string advice = "Restore the template and the tokenizer_config.json beside the run's tokenizer";
    if (is_end) {
      advice = fmt::format("Give the model eos_token_id: {}, in the deck or in the config.json of model.from",
                           before.fixed.at(key));
    } else if (key == template_key && before.given.contains("data.chat_template")) {
      advice = "Set data.chat_template to the run's, which was " + before.given.at("data.chat_template");
    } else if (key == template_key && !deck.data.chat_template.empty()) {
      advice = "The run had its tokenizer's template, so leave data.chat_template out";
    }
    reject_input(
        "the deck does not fit the checkpoint {}:\n  {}\n{}. To go on with another one, export the run and "
        "name the export in model.from.",
        checkpoint.folder.string(), describe_change(key, before.fixed, now.fixed), advice);
  }
}

void check_same_run(const Checkpoint& checkpoint, const RunOrigin& now) {
  const RunOrigin& before = checkpoint.manifest.origin;
  Keys keys = misfits(before, now);
  std::erase_if(keys, is_markup);
  if (has(keys, data_key)) std::erase(keys, tokens_key);
  // Replacing a damaged image must not end the run. Its size in tokens is among the documents' lengths.
  std::erase(keys, images_key);
  std::string advice = "Undo that to continue the run, or give another output.dir to start a new one. ";
  const bool changes_adapter = before.fixed.at("lora.rank") != "0" &&
                               std::ranges::any_of(keys, [](auto& key) { return key.starts_with("lora."); });
  advice += changes_adapter
                ? "To start that from this run's weights, export it and name the export in model.from."
                : "With train.init_from the new one starts from this run's weights.";
  if (std::ranges::all_of(keys, is_of_phase)) {
    advice += fmt::format(" To go on with the change in a new phase, set train.phase_after={}.",
                          checkpoint.manifest.state.step());
  }
  if (checkpoint.manifest.data_revision < Manifest::newest_data_revision &&
      std::ranges::any_of(keys, [](const std::string& key) { return key.starts_with("data."); })) {
    advice +=
        "\nAn earlier Sheaf saved this checkpoint, and fixes since then give other tokens for some data: "
        "they concern the files that a folder stands for, begin and end tokens, chats' targets and video. "
        "The changelog has each step, such as model.eos_token_id=2 for a fresh llama. Or finish the run with "
        "that version, or start a new one from its weights as above.";
  }
  refuse_any(keys, checkpoint, now, advice);
}

void check_changes(const Checkpoint& checkpoint, const RunOrigin& now, bool takes_no_step, const Log& log) {
  const RunOrigin& before = checkpoint.manifest.origin;
  const bool has_other_images = has(misfits(before, now), images_key);
  if (takes_no_step && has_other_images) {
    refuse_any({images_key}, checkpoint, now,
               "The run has no step left to take. Give another output.dir to train on these images.");
  }
  if (takes_no_step) return check_same_settings(checkpoint, now);

  const Keys changed = changed_keys(before, now);
  if (has(changed, init_key)) {
    reject_input(
        "{} is of a run with other first weights: {}.\nLeave that key out to continue the run, or give "
        "another output.dir to start from these.",
        checkpoint.folder.string(), describe_change(init_key, before.given, now.given));
  }
  if (has_other_images) log("changed: image files of data.train differ from those at the checkpoint");
  for (const std::string& key : changed) {
    if (!is_of_job(key)) log("changed: " + describe_change(key, before.given, now.given));
  }
}

void check_same_split(const Checkpoint& checkpoint, const Deck& deck, const Corpus& training) {
  const RunOrigin& before = checkpoint.manifest.origin;
  if (!before.fixed.contains(data_key)) return;
  // The split follows from the share and the number of documents.
  if (!has(differing_keys(before.given, deck.values), "data.held_out") &&
      before.fixed.at(data_key).starts_with(fmt::format("{} documents", training.documents())))
    return;
  reject_input(
      "data.held_out may take documents that {} has trained on, since the run had another share or other "
      "documents. Give the run's data.train and data.held_out, or other files in data.eval",
      checkpoint.folder.string());
}

void carry_over(const RunOrigin& before, RunOrigin& now) {
  for (const auto settings : {&RunOrigin::given, &RunOrigin::resolved}) {
    if (const auto found = (before.*settings).find(init_key); found != (before.*settings).end())
      (now.*settings).insert(*found);
  }
  now.fixed.insert(before.fixed.begin(), before.fixed.end());
}

bool has_other_source(World& world, const RunOrigin& before, const Deck& deck) {
  RunOrigin now;
  add_source(world, deck, now.fixed);
  return !deck.model_folder.empty() && !misfits(before, now).empty();
}

std::optional<Sizes> recorded_sizes(const RunOrigin& before, const RunOrigin& now, Index ranks) {
  const auto recorded = [&](const char* name) {
    return before.choices.contains(name) ? before.choices.at(name) : 0;
  };
  if (recorded("ranks") != ranks || std::ranges::any_of(changed_keys(before, now), bears_on_sizes))
    return std::nullopt;
  Sizes sizes{.shards_weights = recorded("shards_weights") != 0};
  for (const auto& [name, count] : recorded_counts) sizes.*count = recorded(name);
  return sizes.packs > 0 ? std::optional(sizes) : std::nullopt;
}

void record_sizes(const Sizes& sizes, Index ranks, RunOrigin& origin) {
  origin.choices = {{"ranks", ranks}, {"shards_weights", sizes.shards_weights ? 1 : 0}};
  for (const auto& [name, count] : recorded_counts) origin.choices[name] = sizes.*count;
}

bool has_same_length(const RunOrigin& before, const RunOrigin& now) {
  const Keys changed = differing_keys(before.given, now.given);
  return !has(changed, "train.steps") && !has(changed, "train.epochs") && !has(changed, "train.tokens");
}

}  // namespace sheaf
