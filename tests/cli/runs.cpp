#include "cli/runs.hpp"

#include <sys/wait.h>

#include <algorithm>
#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>
#include <fstream>
#include <future>
#include <thread>

#include "backend/registry.hpp"
#include "checkpoint/checkpoint.hpp"
#include "checkpoint/safetensors_writer.hpp"

namespace sheaf::test {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

/// Empty if the file is not there yet.
std::string peek(const fs::path& file) {
  std::ifstream stream(file);
  return {std::istreambuf_iterator<char>(stream), {}};
}

void wait_until(const std::function<bool()>& holds) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  while (!holds() && std::chrono::steady_clock::now() < end)
    std::this_thread::sleep_for(std::chrono::microseconds(300));
  REQUIRE(holds());
}

}  // namespace

fs::path checkpoint_fixture(const std::string& name) {
  return source_dir() / "tests/fixtures/checkpoints" / name;
}

Trainer::Trainer() {
  for (const char* name : {"deck.yaml", "train.jsonl"}) write(name, read_file(checkpoint_fixture(name)));
}

Outcome Trainer::train_while(const std::string& dir, const std::string& keys, int ranks,
                             const std::function<void(const std::vector<pid_t>&)>& act) const {
  const fs::path launch = program().parent_path() / "launch";
  if (ranks > 1 && !fs::exists(launch)) SKIP("this build has no MPI");
  for (const char* name : {"pids", "stdout"}) fs::remove(path() / name);
  const std::string command = fmt::format(
      "cd {0} && XDG_CACHE_HOME={0}/cache OMP_NUM_THREADS=1 {1} sh -c 'echo $$ >>pids; exec \"$@\"' sh {2} "
      "train deck.yaml output.dir={3} {4} >stdout 2>stderr </dev/null",
      shell_word(path()), ranks > 1 ? fmt::format("{} {}", shell_word(launch), ranks) : "",
      shell_word(program()), dir, keys);
  auto status = std::async(std::launch::async, [&] { return std::system(command.c_str()); });
  if (act) {
    wait_until([&] { return std::ranges::count(peek(path() / "pids"), '\n') == ranks; });
    std::vector<pid_t> pids;
    for (const std::string& line : lines_of(read("pids"))) pids.push_back(std::stoi(line));
    act(pids);
  }
  const int ending = status.get();
  return {WIFEXITED(ending) ? WEXITSTATUS(ending) : -1, read("stdout"), read("stderr")};
}

Outcome Trainer::train(const std::string& dir, const std::string& keys, int ranks) const {
  return train_while(dir, keys, ranks, {});
}

std::string Trainer::complete(const std::string& dir, const std::string& keys, int ranks) const {
  const Outcome outcome = train(dir, keys, ranks);
  CAPTURE(dir, keys, ranks, outcome.out, outcome.err);
  REQUIRE(outcome.status == 0);
  return outcome.out;
}

void Trainer::wait_for_step(const std::string& dir, std::size_t step) const {
  bool reached = false;  // a job that continues may take lines away again
  wait_until([&] {
    return reached = reached || (peek(path() / "stdout").find("weights: ") != std::string::npos &&
                                 lines_of(peek(path() / dir / "metrics.jsonl")).size() >= step);
  });
}

std::vector<json> Trainer::metrics(const std::string& dir) const {
  std::vector<json> steps = records(dir + "/metrics.jsonl");
  for (json& step : steps) {
    for (const char* key : {"step_ms", "tokens_per_s", "tflops", "redone"}) step.erase(key);
  }
  return steps;
}

std::vector<std::string> Trainer::checkpoints(const std::string& dir) const {
  std::vector<std::string> names;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(path() / dir / "checkpoints", absent))
    names.push_back(entry.path().filename().string());
  std::ranges::sort(names);
  return names;
}

Tensors Trainer::tensors(const std::string& dir) const {
  const auto checkpoint = find_checkpoint(*single_world(), path() / dir, {}, FileKind::optimizer,
                                          [](std::string_view line) { FAIL(line); });
  if (!checkpoint) FAIL("there is no checkpoint in " << dir);
  Tensors tensors;
  for (const std::string kind : {saved::weight, "mean", "variance"}) {
    for (const auto& [name, tensor] : checkpoint.value().tensors.all(kind)) {
      std::vector<float>& values = tensors[fmt::format("{} {}", kind, name)];
      values.resize(elements_of(tensor.shape()));
      tensor.read(0, std::ssize(values), values.data());
    }
  }
  return tensors;
}

std::map<std::string, std::string> Trainer::files(const std::string& dir) const {
  std::map<std::string, std::string> contents;
  for (const auto& entry : fs::recursive_directory_iterator(path() / dir)) {
    if (entry.is_regular_file()) contents[entry.path().lexically_relative(path() / dir)] = read_file(entry);
  }
  return contents;
}

void check_same_steps(const std::vector<json>& steps, const std::vector<json>& expected) {
  REQUIRE(steps.size() == expected.size());
  for (std::size_t i = 0; i < steps.size(); ++i) {
    INFO(steps[i].dump() << '\n' << expected[i].dump());
    for (const char* key : {"step", "tokens", "targets"}) CHECK(steps[i].at(key) == expected[i].at(key));
    for (const char* key : {"lr", "loss", "aux_loss", "grad_norm"}) {
      if (const json& value = expected[i].at(key); value.is_null()) {  // as in a skipped step
        CHECK(steps[i].at(key).is_null());
      } else {
        CHECK(steps[i].at(key).get<double>() == Catch::Approx(value.get<double>()).epsilon(1e-4));
      }
    }
  }
}

}  // namespace sheaf::test
