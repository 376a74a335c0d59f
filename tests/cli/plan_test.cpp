#include <fmt/core.h>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "cli/user.hpp"

namespace sheaf::test {
namespace {

using Catch::Matchers::ContainsSubstring;
using nlohmann::json;

json plan_of(const User& user, const std::string& arguments) {
  return json::parse(user.succeed("plan " + arguments + " --json").out);
}

std::string line_with(const std::string& text, const std::string& start) {
  for (const std::string& line : lines_of(text)) {
    if (line.starts_with(start)) return line;
  }
  FAIL("no line starts with " << start << " in " << text);
  return {};
}

TEST_CASE("plan writes no run, and foretells the run's memory and packs") {
  const User user;
  const std::string planned = user.succeed("plan deck.yaml").out;
  const json packs = plan_of(user, "deck.yaml --packs 4").at("packs");
  CHECK_FALSE(std::filesystem::exists(user / "runs"));

  const std::string trained = user.succeed("train deck.yaml train.steps=2").out;
  for (const char* start : {"memory:", "packs:", "backend:"})
    CHECK(line_with(planned, start) == line_with(trained, start));
  for (std::size_t pack = 0; const json& step : user.records("runs/deck/metrics.jsonl")) {
    int tokens = 0;
    for (const std::size_t end = pack + 2; pack < end; ++pack) {
      for (const json& document : packs.at(pack).at("documents")) tokens += document.at("rows").get<int>();
    }
    CHECK(step.at("tokens") == tokens);
  }
}

TEST_CASE("plan draws a pack with its padding and Megatron's shards") {
  const User user;
  user.write("two.jsonl", "{\"input_ids\": [1,2,3,4,5,6,7,8]}\n{\"input_ids\": [1,2,3]}\n");
  CHECK_THAT(user.succeed("plan deck.yaml data.train=two.jsonl data.shuffle=false parallel.context=2 "
                          "'packing={token_budget: 16, alignment: 4, policy: greedy}'")
                 .out,
             ContainsSubstring("Packs: 68.8% full, over the first 1\n"
                               "  pack 1       |aaaaaaaabbb.....| 11 tokens in 2 documents\n"
                               "    context 0  |aa    aab       | 5\n"
                               "    context 1  |  aaaa   bb     | 6\n"));
}

TEST_CASE("plan shows each source, and its text stays text") {
  const User user;
  user.write("a\x1b[2J.jsonl", R"({"text": "\u001b[31m\"é\\\n\u009b\u202e"})");
  const std::string arguments =
      "deck.yaml 'data.train=[{path: a*.jsonl, share: 1}, {path: eval.jsonl, share: 3}]' data.eval=null";
  const Outcome outcome = user.succeed("plan " + arguments);
  CHECK_THAT(outcome.out, ContainsSubstring(R"("\u001b[31m\"é\\\n\u009b\u202e<256>")"));
  CHECK_THAT(outcome.out + outcome.err, !ContainsSubstring("\x1b"));
  const json sources = plan_of(user, arguments).at("sources");
  REQUIRE(sources.size() == 2);
  CHECK(sources[1].at("share") == 0.75);
  CHECK(sources[1].at("documents") == 2);
  CHECK(sources[1].at("tokens") == std::string("3 times 3 is 9.0 is 0.").size() + 2);
}

TEST_CASE("plan marks a record's targets") {
  const User user;
  user.write("a:b.jsonl",
             "{\"text\": \"no\"}\n{\"input_ids\": [104, 10, 200, 105], \"labels\": [104, -100, 200, 7]}\n");
  CHECK(user.succeed("plan deck.yaml --record a:b.jsonl:2").out == R"(4 tokens, of which 2 are targets (*)
position        id  text
       0       104  "h"
       1        10  "\n"
       2 *     200  "\xc8"
       3 *     105  "i", with the label 7
)");
}

TEST_CASE("plan --verify lists every bad record") {
  const User user;
  CHECK_THAT(user.succeed("plan deck.yaml --verify").err, ContainsSubstring("good documents: 62"));
  user.write("train.jsonl", "{\"text\": \"good\"}\n{\"text\": 5}\n{\"text\": \"good\"}\n{\"text\n");
  user.write("eval.jsonl", "{\"input_ids\": [1, 9999]}\n");
  const Outcome outcome = user.sheaf("plan deck.yaml --verify");
  CHECK(outcome.status == 2);
  CHECK(lines_of(outcome.out).size() == 3);
  for (const char* place : {"train.jsonl:2:", "train.jsonl:4:", "eval.jsonl:1:"})
    CHECK_THAT(outcome.out, ContainsSubstring(place));
  CHECK_THAT(outcome.err, ContainsSubstring("3 faults"));
}

TEST_CASE("plan refuses what is wrong, and says what to give") {
  const auto [arguments, message] = GENERATE(table<std::string, std::string>(
      {{"--gpu h1000", "h100, h200, gb300, a100, mi250x"},
       {"--gpu 80", "such as 40GiB"},
       {"--gpu nanGB", "such as 40GiB"},
       {"--gpu mi250x backend=cuda", "auto, portable"},
       {"--gpu mi250x precision=fp8", "precision: bf16"},
       {"--ranks 0", "--ranks"},
       {"--ranks 3 parallel.context=2", "This would work"},
       {"--ranks 6 parallel.pipeline=2 parallel.expert=2", "a multiple of 4 ranks"},
       {"--record train.jsonl", "train.jsonl:1"},
       {"--record train.jsonl:61", "61"},
       {"data.eval=missing.jsonl", "missing.jsonl"}}));
  CAPTURE(arguments);
  const Outcome outcome = User().sheaf("plan deck.yaml " + arguments);
  CHECK(outcome.status == 2);
  CHECK_THAT(outcome.err, ContainsSubstring(message));
}

TEST_CASE("plan advises freezing an n-gram table, whatever takes most of the memory") {
  const std::string gpu = GENERATE("10GiB", "h200 packing.token_budget=524288");
  CHECK_THAT(
      User()
          .succeed("plan " + input_deck("qwen4_slice.yaml") + " train.freeze=[] --layouts 0 --gpu " + gpu)
          .out,
      ContainsSubstring("train.freeze"));
}

TEST_CASE("plan advises fewer rows only where the model's own state fits") {
  const User user;
  // That state is 38 GiB of the 66 that rank 0 needs.
  const std::string plan =
      "plan " + input_deck("qwen3_5_35b_h100.yaml") + " train.recompute=false --layouts 0 --gpu ";
  CHECK_THAT(user.succeed(plan + "48GiB").out, ContainsSubstring("train.recompute"));
  CHECK_THAT(user.succeed(plan + "32GiB").out,
             ContainsSubstring("a layout that splits it further") && !ContainsSubstring("train.recompute"));
}

TEST_CASE("each layout that plan lists fits when a deck asks for it") {
  const User user;
  const std::string deck = input_deck("slice.yaml") + " --gpu 20GiB --ranks 4";
  const json plan = plan_of(user, deck);
  CHECK(plan.at("fits") == false);
  CHECK(plan.at("layouts").size() >= 3);
  double seconds = 0;
  for (const json& layout : plan.at("layouts")) {
    CAPTURE(layout.dump());
    CHECK(std::exchange(seconds, layout.at("estimated_seconds")) <= layout.at("estimated_seconds"));
    const json chosen = plan_of(user, deck + " --layouts 0 " + layout.at("overrides").get<std::string>());
    CHECK(chosen.at("fits") == true);
    CHECK(chosen.at("packs_per_pass") == layout.at("packs_per_pass"));
    json peak = 0;
    for (const json& stage : chosen.at("stages")) peak = std::max(peak, stage.at("peak_bytes"));
    CHECK(peak == layout.at("peak_bytes"));
    CHECK(peak < std::int64_t{20} << 30);
  }
  CHECK_THAT(user.succeed("plan " + input_deck("slice.yaml") + " --gpu 1GiB").out,
             ContainsSubstring("No layout of 1 rank fits") && ContainsSubstring("No number of ranks fits"));
}

TEST_CASE("plan finds the fewest ranks that fit, and slow links change the order of their layouts") {
  const User user;
  const std::string deck = input_deck("slice.yaml") + " --gpu 20GiB train.packs_per_step=64 ";
  const json plan = plan_of(user, deck);
  const int fewest = plan.at("fewest_ranks");
  CHECK(plan.at("fits") == false);
  REQUIRE(!plan.at("layouts").empty());
  CHECK(plan.at("layouts").at(0).at("ranks") == fewest);
  for (int ranks = 1; ranks < fewest; ++ranks)
    CHECK(plan_of(user, deck + fmt::format("--ranks {}", ranks)).at("layouts").empty());

  const json fast = plan_of(user, deck + "--ranks 8 --in-node 1e6 --latency 0").at("layouts").at(0);
  const json slow = plan_of(user, deck + "--ranks 8 --in-node 0.1").at("layouts").at(0);
  CHECK(slow.at("sent_bytes") < fast.at("sent_bytes"));
  CHECK(slow.at("estimated_seconds").get<double>() > slow.at("sent_bytes").get<double>() / 0.1e9);
}

}  // namespace
}  // namespace sheaf::test
