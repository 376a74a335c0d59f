#pragma once

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <sheaf/error.hpp>
#include <string>
#include <vector>

#include "deck/deck.hpp"
#include "support/paths.hpp"

namespace sheaf::test {

using Words = std::vector<std::string>;

/// Three lines that make a whole deck.
inline const std::string small_deck =
    "model: {model_type: llama, hidden_size: 64, num_attention_heads: 4, num_hidden_layers: 2}\n"
    "data: {train: a.jsonl}\n"
    "train: {steps: 5}\n";

/// Loads `text` as deck.yaml in a new folder.
struct DeckFolder {
  TempDir dir;

  Deck load(const std::string& text, const Words& overrides = {}, DeckUse use = DeckUse::train) const {
    return load_deck(dir.write("deck.yaml", text), overrides, use);
  }

  /// Checks that loading fails with an `InputError` that holds all of `words`.
  void refuses(const std::string& text, const Words& overrides, const Words& words) const {
    std::string message = "(it loaded)";
    try {
      load(text, overrides);
    } catch (const InputError& error) {
      message = error.what();
    }
    for (const std::string& word : words) CHECK_THAT(message, Catch::Matchers::ContainsSubstring(word));
  }
};

}  // namespace sheaf::test
