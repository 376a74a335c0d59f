#pragma once

#include <sys/types.h>

#include <functional>
#include <map>

#include "cli/user.hpp"

namespace sheaf::test {

using Tensors = std::map<std::string, std::vector<float>>;

/// A user whose deck.yaml and train.jsonl are those of tests/fixtures/checkpoints.
class Trainer : public User {
 public:
  Trainer();

  /// `sheaf train deck.yaml output.dir=DIR KEYS`. It skips the test if the build lacks MPI for the ranks.
  Outcome train(const std::string& dir, const std::string& keys = "", int ranks = 1) const;
  /// The same, and the test ends unless it succeeds. Returns the log.
  std::string complete(const std::string& dir, const std::string& keys = "", int ranks = 1) const;
  /// Calls `act` with the ranks' process ids while the job runs, and then waits for its end.
  Outcome train_while(const std::string& dir, const std::string& keys, int ranks,
                      const std::function<void(const std::vector<pid_t>&)>& act) const;
  /// Returns once the job has loaded its weights and the metrics have so many lines.
  void wait_for_step(const std::string& dir, std::size_t step) const;

  /// Without the timings.
  std::vector<nlohmann::json> metrics(const std::string& dir) const;
  /// The names in the run's folder of checkpoints, in order.
  std::vector<std::string> checkpoints(const std::string& dir) const;
  /// Weights and moments of the newest checkpoint.
  Tensors tensors(const std::string& dir) const;
  /// Every file below `dir`, by name.
  std::map<std::string, std::string> files(const std::string& dir) const;
};

std::filesystem::path checkpoint_fixture(const std::string& name);

/// The same packs and rates exactly, and the same losses and norms to rounding.
void check_same_steps(const std::vector<nlohmann::json>& steps, const std::vector<nlohmann::json>& expected);

}  // namespace sheaf::test
