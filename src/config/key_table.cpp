#include "config/key_table.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <limits>

#include "config/yaml.hpp"

namespace sheaf {
namespace {

constexpr std::size_t most_unknown = 100;  // in one error, since each costs a search

std::string_view last_part(std::string_view dotted) { return dotted.substr(dotted.rfind('.') + 1); }

/// Whether `word` is made of some of `name`'s letters, from the first on: `lr` of `learning_rate`.
bool abbreviates(std::string_view word, std::string_view name) {
  if (word.empty() || !name.starts_with(word.front())) return false;
  std::size_t matched = 0;
  for (const char c : name) matched += matched < word.size() && word[matched] == c ? 1 : 0;
  return matched == word.size();
}

/// A misspelling in the right section and the right name in a wrong one both count as near.
std::size_t key_distance(std::string_view given, std::string_view known) {
  const std::string_view a = last_part(given);
  const std::string_view b = last_part(known);
  const bool same_section =
      given.substr(0, given.size() - a.size()) == known.substr(0, known.size() - b.size());
  std::size_t distance = 2 * edit_distance(a, b);
  if (abbreviates(a, b) || abbreviates(b, a)) distance = std::min<std::size_t>(distance, 5);
  if (b.size() > 2 && a.ends_with(b)) distance = std::min<std::size_t>(distance, 4);
  return same_section ? distance : 2 * distance + 1;
}

}  // namespace

void reject_unknown(const std::vector<std::string>& unknown, std::string_view advice) {
  if (!unknown.empty()) reject_input("{}{}", fmt::join(unknown, "\n"), advice);
}

void KeyTable::add_refused(const std::string& name, const std::string& reason) {
  add({name, "", "", "", [reason](const Value& value) { reject_value(value, "{}", reason); }});
}

const Key* KeyTable::find(std::string_view name) const {
  const auto found = std::ranges::find(keys_, name, &Key::name);
  return found == keys_.end() ? nullptr : &*found;
}

void KeyTable::read(const Value& map) const {
  std::vector<std::string> unknown;
  read(map, unknown);
  reject_unknown(unknown);
}

void KeyTable::read(const Value& map, std::vector<std::string>& unknown) const {
  read_section(map, "", unknown);
}

std::string KeyTable::reference(std::string_view section) const {
  std::string table = "| Key | Value | Default | Meaning |\n|---|---|---|---|\n";
  for (const Key& key : keys_) {
    if (key.help.empty()) continue;
    table += fmt::format("| `{}` | {} | {} | {} |\n", dotted_key(section, key.name), key.type, key.fallback,
                         key.help);
  }
  return table;
}

Value KeyTable::literal(const std::string& text) { return parse_value(text, "a default"); }

void KeyTable::read_section(const Value& map, const std::string& section,
                            std::vector<std::string>& unknown) const {
  if (map.kind != Value::Kind::map) reject_value(map, "expected a map of keys, found {}", map.describe());
  for (const Value& entry : map.items) {
    const std::string name = dotted_key(section, entry.name);
    const Key* key = find(name);
    // A dotted spelling would let one key stand twice in a file.
    if (key != nullptr && !key->help.empty() && entry.name.find('.') != std::string::npos) {
      reject_value(entry, "only overrides have dotted keys; nest it in its section");
    }
    if (key == nullptr &&
        std::ranges::none_of(keys_, [&](auto& it) { return it.name.starts_with(name + '.'); })) {
      if (unknown.size() == most_unknown) reject_unknown(unknown, "\nMore keys are unknown");
      unknown.push_back(
          fmt::format("{}: {}: unknown key; {}", entry.place, entry.key, suggestion(entry, name)));
      continue;
    }
    if (entry.kind == Value::Kind::null) continue;
    if (key != nullptr) {
      key->read(entry);
    } else {
      read_section(entry, name, unknown);
    }
  }
}

std::string KeyTable::suggestion(const Value& unknown, const std::string& name) const {
  if (unknown.name.find_first_of(":=") != std::string::npos) return "write 'key: value', with the space";
  if (unknown.name.find("\u00a0") != std::string::npos) return "it holds a no-break space; use plain ones";
  // An override's unknown section holds the key that was meant: `training.batch_size=8`.
  for (const Value* key = &unknown;; key = &key->items.front()) {
    if (const auto advice = advice_.find(key->name); advice != advice_.end()) return advice->second;
    if (key->kind != Value::Kind::map || key->items.size() != 1) break;
  }
  std::string_view best;
  std::size_t least = std::numeric_limits<std::size_t>::max();
  for (const Key& key : keys_) {
    if (key.help.empty()) continue;
    // The key, and each section that holds it.
    for (std::string_view known = key.name;; known = known.substr(0, known.rfind('.'))) {
      if (const std::size_t distance = key_distance(name, known); distance < least) {
        least = distance;
        best = known;
      }
      if (known.find('.') == std::string_view::npos) break;
    }
  }
  return fmt::format("the nearest is '{}{}'", unknown.key.substr(0, unknown.key.size() - name.size()), best);
}

}  // namespace sheaf
