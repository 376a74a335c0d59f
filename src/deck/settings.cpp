#include "deck/settings.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <optional>

#include "config/choices.hpp"
#include "config/types.hpp"
#include "deck/deck.hpp"

namespace sheaf {
namespace {

template <class T>
std::optional<T> read_as(const Type<T>& type, const std::string& text) {
  try {
    return type.read({.kind = Value::Kind::scalar, .text = text});
  } catch (const InputError&) {
    return std::nullopt;
  }
}

std::optional<double> as_number(const std::string& text) {
  return read_as(number(Bound::closed, std::numeric_limits<float>::lowest()), text);
}

/// transformers refuses an integer where it expects a float.
bool holds_float(std::string_view key) {
  return std::ranges::any_of(std::array{"_coef", "_eps", "_range", "_theta", "factor", "_dropout"},
                             [&](const char* ending) { return key.ends_with(ending); });
}

std::string scalar_json(const Value& value) {
  const auto whole = read_as(integer(std::numeric_limits<std::int32_t>::min()), value.text);
  if (whole && !holds_float(value.key)) return fmt::format("{}", *whole);
  if (const auto real = as_number(value.text)) return fmt::format("{:.17e}", *real);
  if (const auto flag = read_as(boolean(), value.text)) return fmt::format("{}", *flag);
  return json_string(value.text);
}

}  // namespace

void add_settings(const Value& value, const std::string& prefix, Settings& settings) {
  if (value.kind == Value::Kind::scalar) {
    const auto [entry, is_new] = settings.try_emplace(prefix + value.key, value.text);
    if (!is_new) entry->second += ", " + value.text;
  }
  for (const Value& item : value.items) add_settings(item, prefix, settings);
}

Settings fixed_settings(const Deck& deck) {
  Settings settings = deck.model.facts();
  const auto add = [&](const char* key, const auto& value) { settings[key] = fmt::format("{}", value); };
  add("packing.policy", name_among(packing_policy_names, deck.packing.policy));
  add("packing.token_budget", deck.packing.token_budget);
  add("packing.max_sequences", deck.packing.max_sequences);
  add("packing.alignment", deck.packing.alignment);
  add("train.mtp_weight", deck.model.has_mtp ? "above 0" : "0");
  add("optimizer.name", name_among(optimizer_names, deck.optimizer.name));
  add("lora.rank", deck.lora.rank);
  if (deck.lora.rank > 0) add("lora.alpha", deck.lora.alpha);
  add("train.freeze",
      deck.train.frozen.empty() ? "not set" : fmt::format("{}", fmt::join(deck.train.frozen, ", ")));
  add("train.seed", deck.train.seed);
  add("data.shuffle", deck.data.shuffle);
  std::vector<std::string> tokens;
  std::ranges::transform(deck.data.special_tokens, std::back_inserter(tokens), json_string);
  add("data.special_tokens", fmt::format("[{}]", fmt::join(tokens, ", ")));
  if (const auto& vision = deck.model.vision) {
    add("vision.freeze", deck.vision.freeze);  // it decides which parameters have optimizer state
    add("data.min_pixels", vision->min_pixels);
    add("data.max_pixels", vision->max_pixels);
  }
  const auto& synthetic = deck.data.synthetic;
  add("data.synthetic", synthetic ? fmt::format("{{mean: {}, sigma: {}, min: {}, max: {}}}", synthetic->mean,
                                                synthetic->sigma, synthetic->min, synthetic->max)
                                  : "none");
  if (synthetic) add("data.synthetic.images", synthetic->images);
  if (synthetic && synthetic->masked > 0) add("data.synthetic.masked", synthetic->masked);
  return settings;
}

std::vector<std::string> differing_keys(const Settings& before, const Settings& now) {
  Settings all = before;
  all.insert(now.begin(), now.end());
  std::vector<std::string> keys;
  for (const auto& [key, text] : all) {
    if (before.contains(key) && now.contains(key)) {
      const std::string& other = now.at(key);
      if (text == other) continue;
      // Beyond this, two integers may be one double.
      const auto value = as_number(text);
      if (value && *value < 0x1p53 && value == as_number(other)) continue;
    }
    keys.push_back(key);
  }
  return keys;
}

std::string config_json(const Value& section) {
  if (section.kind == Value::Kind::scalar) {
    const bool is_list =
        section.name == "layer_types" || section.name == "mlp_only_layers" || section.name == "ple_layer_ids";
    return is_list ? '[' + scalar_json(section) + ']' : scalar_json(section);
  }
  const bool is_map = section.kind == Value::Kind::map;
  std::vector<std::string> items;
  for (const Value& item : section.items) {
    if (item.kind == Value::Kind::null) {
      // Here it means "none", and not the default.
      if (item.name == "q_lora_rank" || item.name == "sliding_window")
        items.push_back(json_string(item.name) + ": null");
    } else if (is_map) {
      items.push_back(json_string(item.name) + ": " + config_json(item));
    } else {
      items.push_back(item.kind == Value::Kind::scalar ? scalar_json(item) : config_json(item));
    }
  }
  return fmt::format("{}{}{}", is_map ? '{' : '[', fmt::join(items, ", "), is_map ? '}' : ']');
}

std::string json_string(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    quoted += byte < 0x20 || c == '"' || c == '\\' ? fmt::format("\\u{:04x}", byte) : std::string(1, c);
  }
  return quoted + '"';
}

}  // namespace sheaf
