#pragma once

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <functional>
#include <string>
#include <vector>

#include "data/corpus.hpp"
#include "support/paths.hpp"

namespace sheaf::test {

using Catch::Matchers::ContainsSubstring;
using Ids = std::vector<std::int32_t>;
using Documents = std::vector<Ids>;
using Paths = std::vector<std::filesystem::path>;

/// A folder of data, with a deck for the byte tokenizer whose cache lies in it.
struct Workspace : TempDir {
  Workspace();

  /// `sources` are relative to the folder. Starts `log` afresh.
  std::unique_ptr<Corpus> open(const Paths& sources);
  Documents tokens(const Paths& sources);
  /// The message of the `InputError` that opening throws.
  std::string refusal(const Paths& sources);

  /// The same for one file, written first.
  Documents tokens_of(const std::filesystem::path& name, std::string_view content);
  std::string refusal_of(const std::filesystem::path& name, std::string_view content);

  Paths cache_files() const;

  Deck deck;
  std::string log;
};

Documents tokens_in(const Corpus& corpus);
Documents targets_in(const Corpus& corpus);

/// What the byte tokenizer makes of each text.
Documents as_bytes(const std::vector<std::string>& texts);

/// The message of the `InputError` that `action` throws.
std::string input_error_of(const std::function<void()>& action);

std::filesystem::path tokenizer_fixture(const std::string& name);

}  // namespace sheaf::test
