#include "train/origin.hpp"

#include <algorithm>

#include "data/chat/model_template.hpp"
#include "train/inputs.hpp"

namespace sheaf {
namespace {

using Keys = std::vector<std::string>;

constexpr const char* source_key = "model.from";
constexpr const char* data_key = "data.train";
// Early checkpoints lack these two.
constexpr const char* tokens_key = "data.train's content";
constexpr const char* images_key = "data.train's set of images";

bool has(const Keys& keys, const std::string& key) { return std::ranges::find(keys, key) != keys.end(); }

/// A key that only one side has is unknown to the other, such as one that a later Sheaf has added.
Keys misfits(const RunOrigin& before, const RunOrigin& now) {
  Keys keys = differing_keys(before.fixed, now.fixed);
  std::erase_if(keys, [&](auto& key) { return !before.fixed.contains(key) || !now.fixed.contains(key); });
  return keys;
}

std::string describe_change(const std::string& key, const Settings& before, const Settings& now) {
  const auto text = [&](const Settings& settings) {
    constexpr std::size_t longest = 200;
    const std::string value = settings.contains(key) ? settings.at(key) : "not set";
    return value.size() > longest ? value.substr(0, longest) + "..." : value;
  };
  return fmt::format("{} was {}, and is now {}", key, text(before), text(now));
}

void refuse_any(const Keys& keys, const Checkpoint& checkpoint, const RunOrigin& now, const char* advice) {
  if (keys.empty()) return;
  const RunOrigin& before = checkpoint.manifest.origin;
  std::string lines;
  for (const std::string& key : keys) lines += "\n  " + describe_change(key, before.fixed, now.fixed);
  // One of these may be the cause, such as the tokenizer for the data.
  for (const std::string& key : differing_keys(before.given, now.given)) {
    const bool is_near = std::ranges::any_of(
        keys, [&](const std::string& other) { return key.starts_with(other.substr(0, other.find('.'))); });
    const bool is_digest = key == data_key || key == source_key;
    if (is_near && (is_digest || !now.fixed.contains(key)))
      lines += "\n  " + describe_change(key, before.given, now.given);
  }
  reject_input("the deck does not fit the checkpoint {}:{}\n{}", checkpoint.folder.string(), lines, advice);
}

}  // namespace

RunOrigin origin_of(const Deck& deck, const Corpus* corpus) {
  RunOrigin origin{deck.values, fixed_settings(deck), deck.model_folder, deck.fresh_config,
                   deck.data.tokenizer};
  const std::string source =
      deck.model_folder.empty() ? "fresh weights" : digest_of_weights(deck.model_folder);
  if (!source.empty()) origin.fixed[source_key] = source;
  if (corpus != nullptr && !deck.data.synthetic) {
    origin.fixed[data_key] =
        fmt::format("{} documents with digest {:016x}", corpus->documents(), digest_of(*corpus));
    const ContentDigest content = corpus->content();
    origin.fixed[tokens_key] = fmt::format("digest {:016x}", content.tokens);
    if (content.images != 0) origin.fixed[images_key] = fmt::format("digest {:016x}", content.images);
  }
  if (corpus != nullptr && !deck.data.chat_template.empty())
    origin.chat_template = chat::template_text(deck.data);
  return origin;
}

void check_same_model(const Checkpoint& checkpoint, const RunOrigin& now) {
  Keys keys = misfits(checkpoint.manifest.origin, now);
  std::erase_if(keys, [](const std::string& key) { return !key.starts_with("model.") || key == source_key; });
  refuse_any(keys, checkpoint, now, "Give the model that the run trained, or another run's folder.");
}

void check_same_run(const Checkpoint& checkpoint, const RunOrigin& now, bool finished, const Log& log) {
  const RunOrigin& before = checkpoint.manifest.origin;
  const Keys changed = differing_keys(before.given, now.given);
  Keys keys = misfits(before, now);
  if (has(keys, data_key)) std::erase(keys, tokens_key);
  // Replacing a damaged image must not end the run. Its size in tokens is among the documents' lengths.
  const bool has_other_images = std::erase(keys, images_key) > 0;
  if (finished && !has(changed, data_key) && std::erase(keys, data_key) + std::erase(keys, tokens_key) > 0)
    log("ignored: the documents of data.train have changed");
  refuse_any(keys, checkpoint, now,
             "Undo that to continue the run, or give another output.dir to start a new one. "
             "With train.init_from the new one starts from this run's weights.");
  if (has_other_images) {
    log(fmt::format("{}: image files of data.train differ from those at the checkpoint",
                    finished ? "ignored" : "changed"));
  }
  for (const std::string& key : changed) {
    if (key == "output.dir" || key == "train.stop_after") continue;
    const bool is_ignored = finished || key == "train.init_from";
    log(fmt::format("{}: {}", is_ignored ? "ignored" : "changed",
                    describe_change(key, before.given, now.given)));
  }
}

bool has_other_source(const RunOrigin& before, const RunOrigin& now) {
  return !now.source.empty() && has(misfits(before, now), source_key);
}

bool has_same_length(const RunOrigin& before, const RunOrigin& now) {
  const Keys changed = differing_keys(before.given, now.given);
  return !has(changed, "train.steps") && !has(changed, "train.epochs") && !has(changed, "train.tokens");
}

}  // namespace sheaf
