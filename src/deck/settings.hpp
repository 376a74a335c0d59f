#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

// Decks as text, for a checkpoint to record and to compare.

namespace sheaf {

struct Deck;
struct Value;

/// By dotted key.
using Settings = std::map<std::string, std::string>;

/// Adds each scalar below `value` as it is spelt. Those of one list are joined.
void add_settings(const Value& value, const std::string& prefix, Settings& settings);

/// What must not change during a run: the model's mathematics, and what decides the packs. Defaults are
/// filled in and spellings do not matter. Checkpoints store these, so a key's text must stay as it is.
Settings fixed_settings(const Deck& deck);

/// The keys that differ, also by being absent. Numbers are compared as numbers.
std::vector<std::string> differing_keys(const Settings& before, const Settings& now);

/// A deck's `model` section, as the text of a config.json.
std::string config_json(const Value& section);

/// With its quotes.
std::string json_string(std::string_view text);

}  // namespace sheaf
