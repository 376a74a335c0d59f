#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "support/paths.hpp"

namespace sheaf::test {

struct Outcome {
  int status = 0;
  std::string out;
  std::string err;
};

/// Someone at a shell, in a new folder that holds `deck.yaml` for a tiny hybrid MoE, and its data:
/// `train.jsonl` and `eval.jsonl`.
class User : public TempDir {
 public:
  /// Skips the running test where the build's hardware is missing.
  User();

  /// Runs `sheaf ARGUMENTS`, as the shell splits them.
  Outcome sheaf(const std::string& arguments) const;
  /// The same, and the test ends unless it succeeds.
  Outcome succeed(const std::string& arguments) const;

  std::string read(const std::filesystem::path& name) const;
  std::vector<nlohmann::json> records(const std::filesystem::path& name) const;
};

std::string read_file(const std::filesystem::path& path);
std::vector<std::string> lines_of(const std::string& text);

std::string shell_word(const std::filesystem::path& path);

/// A deck of inputs/, quoted for the shell.
std::string input_deck(const std::string& name);

}  // namespace sheaf::test
