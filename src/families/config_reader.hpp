#pragma once

#include "config/key_table.hpp"
#include "config/yaml.hpp"
#include "families/family.hpp"

namespace sheaf {

/// Gives a family the values of a config, and notes each key that it asks for.
struct ConfigReader {
  const Family& family;
  const Value& outer;
  const Value& map;              ///< its `text_config`, or else all of it
  std::filesystem::path folder;  ///< empty for a deck's config
  KeyTable keys;                 ///< so far; a family adds fixed, refused and ignored keys itself
  Value defaults = parse_value('{' + family.defaults + '}', "a default");

  /// The config's value, or else the family's default, or else `fallback`.
  template <class T>
  T get(const std::string& name, const Type<T>& type, const std::string& help,
        const char* fallback = nullptr) {
    const std::optional<Value> value = look_up({name, type.name, "", help}, fallback);
    if (!value) fail("the family {} has no default for {}", family.model_type, name);
    return type.read(*value);
  }

  /// The same for a key that may have no default, for which `otherwise` says in words what happens then.
  template <class T>
  std::optional<T> find(const std::string& name, const Type<T>& type, const std::string& help,
                        const char* otherwise = "derived") {
    const std::optional<Value> value = look_up({name, type.name, otherwise, help}, nullptr);
    return value ? std::optional(type.read(*value)) : std::nullopt;
  }

  bool is_file() const { return !folder.empty(); }
  /// For the few keys whose null means "none" to transformers, and not the default.
  bool is_null(const char* name) const { return map.entry(name) != map.find(name); }

  template <class... Args>
  [[noreturn]] void reject(const char* name, fmt::format_string<Args...> format, Args&&... args) const {
    reject_value(map.nearest(name), format, std::forward<Args>(args)...);
  }

 private:
  std::optional<Value> look_up(Key key, const char* fallback);
};

/// The names that `model_type` may have.
Type<std::string> model_types();

/// The model of a deck's `model` map, or of the config.json of `folder` with a deck's `overrides`.
ModelSpec read_config(const Value& config, const std::filesystem::path& folder = {},
                      const std::vector<Value>& overrides = {});

/// Every family's keys and defaults, for the reference and for suggestions. They accept any value.
KeyTable all_config_keys();

}  // namespace sheaf
