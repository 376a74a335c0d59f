#include <array>
#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <map>
#include <sstream>

#include "cli/user.hpp"
#include "core/device.hpp"
#include "deck/deck.hpp"

namespace sheaf::test {
namespace {

/// In nats: the best loss for a model that ignores the context.
double unigram_entropy(const std::string& text) {
  std::array<double, 256> counts{};
  for (const char c : text) ++counts.at(static_cast<unsigned char>(c));
  double entropy = 0;
  for (const double count : counts) {
    const double share = count / static_cast<double>(text.size());
    if (share > 0) entropy -= share * std::log(share);
  }
  return entropy;
}

TEST_CASE("every deck in inputs has a plan that fits the hardware that it is for") {
  const User user;
  // The user's files stand in for data that a script makes.
  const std::string own_data = "data.train=train.jsonl data.eval=eval.jsonl data.tokenizer=bytes";
  const std::map<std::string, std::string> arguments{{"captions", own_data},
                                                     {"python_docs", own_data + " --gpu h100"},
                                                     {"quickstart", ""},
                                                     {"qwen3_5_35b_h100", "--gpu h100 --ranks 16"},
                                                     {"qwen3_5_397b_h100", "--gpu h100 --ranks 256"},
                                                     {"qwen3_5_35b_gb300", "--gpu gb300 --ranks 72"}};
  std::size_t decks = 0;
  for (const auto& entry : std::filesystem::directory_iterator(source_dir() / "inputs")) {
    if (entry.path().extension() != ".yaml") continue;
    CAPTURE(entry.path());
    const auto own = arguments.find(entry.path().stem().string());
    const Outcome outcome = user.succeed("plan " + shell_word(entry.path()) + " --json " +
                                         (own != arguments.end() ? own->second : "--gpu h100"));
    CHECK(nlohmann::json::parse(outcome.out).at("fits") == true);
    ++decks;
  }
  CHECK(decks >= 10);
}

TEST_CASE("a short run of the quickstart beats the held-out text's unigram entropy") {
  const User user;
  user.succeed("train " + input_deck("quickstart.yaml") +
               " train.steps=80 train.packs_per_step=1 optimizer.warmup_steps=10 output.dir=out");
  std::string held_out;
  for (const char* folder : {"tests/data", "tests/deck"}) {
    for (const auto& entry : std::filesystem::directory_iterator(source_dir() / folder)) {
      if (entry.path().extension() == ".cpp") held_out += read_file(entry.path());
    }
  }
  const nlohmann::json last = user.records("out/eval.jsonl").back();
  REQUIRE(last.at("targets") == held_out.size());
  CHECK(last.at("loss").get<double>() < unigram_entropy(held_out) - 0.2);
}

TEST_CASE("the decks of the pre-training follow each other") {
  const User user;
  const auto train = [&](const char* deck, int after) {
    return user
        .succeed(
            fmt::format("train {} output.dir=out data.eval=eval.jsonl train.phase_after={} train.steps={}",
                        input_deck(fmt::format("pretraining/{}.yaml", deck)), after, after + 1))
        .out;
  };
  train("1-stable", 0);
  CHECK(train("2-long", 1).find("is new") == std::string::npos);
  CHECK(train("3-anneal", 2).find("*.cu is new") != std::string::npos);
  CHECK(user.records("out/metrics.jsonl").size() == 3);
}

TEST_CASE("a benchmark's steps hold the packs that the PyTorch peer reads") {
  const User user;
  user.succeed(
      "train " + input_deck("small.yaml") +
      " train.steps=2 output.dir=out model.vocab_size=64 model.hidden_size=16 model.num_hidden_layers=1"
      " model.linear_num_key_heads=1 model.linear_num_value_heads=1 model.num_experts=4"
      " model.moe_intermediate_size=8 model.shared_expert_intermediate_size=8");
  const std::vector<std::string> packs = lines_of(read_file(source_dir() / "perf/packs/small.txt"));
  const std::vector<nlohmann::json> steps = user.records("out/metrics.jsonl");
  REQUIRE(steps.size() == 2);
  for (std::size_t step = 0; step < steps.size(); ++step) {
    std::istringstream lengths(packs.at(2 * step) + " " + packs.at(2 * step + 1));
    Index tokens = 0;
    for (Index length = 0; lengths >> length;) tokens += length;
    CHECK(steps[step].at("tokens") == tokens);
  }
}

}  // namespace
}  // namespace sheaf::test
