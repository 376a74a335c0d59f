#include "cli/user.hpp"

#include <fmt/core.h>
#include <sys/wait.h>

#include <catch2/catch_test_macros.hpp>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "backend/registry.hpp"

namespace sheaf::test {
namespace {

constexpr const char* deck = R"(model:
  model_type: qwen3_5_moe_text
  vocab_size: 264
  hidden_size: 64
  num_hidden_layers: 2
  layer_types: [linear_attention, full_attention]
  num_attention_heads: 1
  num_key_value_heads: 1
  head_dim: 64
  linear_num_key_heads: 1
  linear_num_value_heads: 1
  linear_key_head_dim: 64
  linear_value_head_dim: 64
  num_experts: 4
  num_experts_per_tok: 2
  moe_intermediate_size: 32
  shared_expert_intermediate_size: 32
data: {train: train.jsonl, eval: eval.jsonl}
packing: {token_budget: 128}
optimizer: {lr: 1.0e-2, warmup_steps: 2}
train: {steps: 5, packs_per_step: 2}
)";

}  // namespace

std::string shell_word(const std::filesystem::path& path) {
  std::string word = "'";
  for (const char c : path.string()) word += c == '\'' ? "'\\''" : std::string(1, c);
  return word + "'";
}

User::User() {
  if (const std::string missing = missing_hardware(); !missing.empty()) SKIP(missing);
  write("deck.yaml", deck);
  std::string train;
  for (int i = 0; i < 60; ++i)
    train += fmt::format("{{\"text\": \"{} times {} is {}.\"}}\n", i, 7 * i, 7 * i * i);
  write("train.jsonl", train);
  write("eval.jsonl", "{\"text\": \"3 times 3 is 9.\"}\n{\"text\": \"0 is 0.\"}\n");
}

Outcome User::sheaf(const std::string& arguments) const {
  const std::string command = fmt::format("cd {0} && XDG_CACHE_HOME={0}/cache {1} >stdout 2>stderr {2}",
                                          shell_word(path()), shell_word(program()), arguments);
  const int status = std::system(command.c_str());
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read("stdout"), read("stderr")};
}

Outcome User::succeed(const std::string& arguments) const {
  Outcome outcome = sheaf(arguments);
  CAPTURE(arguments, outcome.out, outcome.err);
  REQUIRE(outcome.status == 0);
  return outcome;
}

std::string User::read(const std::filesystem::path& name) const { return read_file(path() / name); }

std::vector<nlohmann::json> User::records(const std::filesystem::path& name) const {
  std::vector<nlohmann::json> records;
  for (const std::string& line : lines_of(read(name))) records.push_back(nlohmann::json::parse(line));
  return records;
}

std::string read_file(const std::filesystem::path& path) {
  const std::ifstream file(path, std::ios::binary);
  CAPTURE(path);
  REQUIRE(file.is_open());
  std::ostringstream text;
  text << file.rdbuf();
  return text.str();
}

std::vector<std::string> lines_of(const std::string& text) {
  std::istringstream stream(text);
  std::vector<std::string> lines;
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

std::string input_deck(const std::string& name) { return shell_word(source_dir() / "inputs" / name); }

}  // namespace sheaf::test
