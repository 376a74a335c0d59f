// What tells how a run goes: its length, its held-out sets and best checkpoint, and the records of a step.

#include <algorithm>
#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "cli/runs.hpp"
#include "core/error.hpp"

namespace sheaf::test {
namespace {

using Catch::Matchers::ContainsSubstring;
using nlohmann::json;

json printed(const Trainer& user, const std::string& arguments) {
  return json::parse(user.succeed(arguments).out);
}

TEST_CASE("each named set has the loss that it has alone") {
  const Trainer user;
  user.write("other.txt", "Quite another text, and a longer one than a pack holds.");
  const std::string keys = "train.steps=3 'data.eval={sums: eval.jsonl, prose: [other.txt]}'";
  CHECK_THAT(user.complete("out", keys), ContainsSubstring(": sums ") && ContainsSubstring(", prose "));
  const json last = user.records("out/eval.jsonl").back();
  for (const auto& [name, file] : {std::pair{"sums", "eval.jsonl"}, {"prose", "other.txt"}}) {
    json alone = printed(user, fmt::format("eval deck.yaml output.dir=out data.eval={}", file));
    alone.erase("step");
    CHECK(last.at("sets").at(name) == alone);
  }
  const json both = printed(user, "eval deck.yaml output.dir=out data.eval=[eval.jsonl,other.txt]");
  CHECK(last.at("targets") == both.at("targets"));
  CHECK(last.at("loss").get<double>() == Catch::Approx(both.at("loss").get<double>()).epsilon(1e-5));
  CHECK(printed(user, "eval out/invocations/0001/deck.yaml").at("sets") == last.at("sets"));
  CHECK_THAT(user.train("bad", "'data.eval={a/b: eval.jsonl}'").err, ContainsSubstring("only letters"));
}

TEST_CASE("the checkpoint with the lowest held-out loss is kept, and --step best names it") {
  const Trainer user;
  const int ranks = GENERATE(1, 2);
  // The model first learns what both texts share, and then that the training data has no capital.
  user.write("eval.jsonl", "{\"text\": \"1 + 1 QJXZKWVYB\"}\n");
  const std::string keys =
      "data.eval=eval.jsonl train.eval_every=1 optimizer.lr=0.03 output.keep_checkpoints=1 ";
  user.complete("out", keys + "train.stop_after=10", ranks);
  user.complete("out", keys, ranks);
  const std::vector<json> losses = user.records("out/eval.jsonl");
  const json best = *std::min_element(losses.begin() + 1, losses.end(), [](const json& a, const json& b) {
    return a.at("loss") < b.at("loss");
  });
  const int step = best.at("step");
  REQUIRE((step > 1 && step < 10));
  const auto name = [](std::size_t number) { return fmt::format("step-{:08}", number); };
  CHECK(user.checkpoints("out") == std::vector{name(step), name(losses.size() - 1)});
  const json scored = printed(user, "eval deck.yaml output.dir=out --step best " + keys);
  CHECK(scored.at("step") == step);
  CHECK(scored.at("loss").get<double>() == Catch::Approx(best.at("loss").get<double>()).epsilon(1e-5));
  CHECK_THAT(user.succeed("export out hf --step best").out, ContainsSubstring(fmt::format("step {} ", step)));

  // Losses on other data do not compare.
  user.write("eval.jsonl", "{\"text\": \"QJXZKWVYBQJXZKW\"}\n");
  user.complete("out", keys + "train.epochs=3", ranks);
  const auto check_best_is_among = [&](std::size_t first_line, std::size_t first_step) {
    const std::vector<json> lines = user.records("out/eval.jsonl");
    REQUIRE(lines.at(first_line).at("step") == first_step);
    const auto lowest =
        std::ranges::min_element(lines.begin() + static_cast<std::ptrdiff_t>(first_line), lines.end(), {},
                                 [](const json& line) { return line.at("loss"); });
    CHECK(printed(user, "eval deck.yaml output.dir=out --step best " + keys).at("step") ==
          lowest->at("step"));
    return lines.size();
  };
  const std::size_t lines = check_best_is_among(losses.size(), losses.size() - 1);

  // Nor do losses on documents that are cut to another length.
  const std::size_t edge = user.metrics("out").size();
  user.complete("out",
                fmt::format("{} train.epochs=null train.phase_after={} train.steps={} packing.token_budget=2",
                            keys, edge, edge + 1),
                ranks);
  check_best_is_among(lines, edge);

  user.complete("plain", keys + "output.keep_best=false");
  CHECK(user.checkpoints("plain").size() == 1);
  user.complete("unscored", "train.steps=1");
  CHECK_THAT(user.sheaf("export unscored hf2 --step best").err, ContainsSubstring("none is the best"));
}

TEST_CASE("skipped steps use up their data and change nothing") {
  const Trainer user;
  const std::string keys = "train.steps=8 output.milestone_every=2 ";
  user.complete("out", keys + "train.stop_after=6");
  const std::vector<json> whole = user.metrics("out");
  const std::string skips = keys + "train.skip_steps=[3-4,6] ";
  CHECK_THAT(user.train("out", skips).err, ContainsSubstring("step 3, which the checkpoint"));
  user.complete("two", keys + "train.stop_after=2");
  user.complete("out", skips + "--step 2 train.stop_after=4");
  CHECK((user.tensors("out") == user.tensors("two")));
  user.complete("out", skips);
  const std::vector<json> steps = user.metrics("out");
  for (int step = 1; step <= 6; ++step) {
    CHECK(steps.at(step - 1).contains("skipped") == (step == 3 || step == 4 || step == 6));
    for (const char* key : {"step", "lr", "total_tokens"})
      CHECK(steps[step - 1].at(key) == whole[step - 1].at(key));
  }
  CHECK(steps[4].at("targets") == whole[4].at("targets"));
  user.complete("unbroken", skips);
  CHECK(user.metrics("unbroken") == steps);
  for (const char* wrong : {"0", "5-3", "1-", "x", "[[1]]", "1-9999999"})
    CHECK(user.train("bad", fmt::format("train.skip_steps={}", wrong)).status == 2);
  user.complete("ranks", skips, 2);
  check_same_steps(user.metrics("ranks"), steps);
}

TEST_CASE("plan --step names each record's file and line") {
  const Trainer user;
  const bool leaves_out = GENERATE(false, true);
  std::string lines;
  for (int line = 1; line <= 60; ++line) {
    lines += line % 7 == 0                 ? "\n"
             : leaves_out && line % 5 == 0 ? "{\"text\": \"\"}\n"
                                           : fmt::format("{{\"text\": \"a.jsonl:{};\"}}\n", line);
  }
  user.write("data/a.jsonl", lines);
  user.write("data/b.json", "[\n{\"text\": \"b.json:2;\"},\n\n{\"text\":\n\"b.json:4;\"}]");
  user.write("c.txt", "c.txt:1;\n");
  user.write("d.txt", "");
  user.write("e.txt", "e.txt:1;\n");
  const std::string plan =
      "plan deck.yaml 'data.train=[{path: data, share: 4}, {path: \"*.txt\", share: 1}]' "
      "train.packs_per_step=999 --step 2 --json ";
  for (const char* split : {"", "data.held_out=0.2"}) {
    const json records = printed(user, plan + split).at("records");
    CHECK(records.size() > 40);
    for (const json& record : records) {
      const std::string name = std::filesystem::path(record.at("file").get<std::string>()).filename();
      CHECK_THAT(record.at("sample"),
                 ContainsSubstring(fmt::format("{}:{};", name, record.at("line").get<int>())));
    }
  }
  CHECK_THAT(user.sheaf("plan deck.yaml --step 99").err, ContainsSubstring("ends before step 99"));
}

TEST_CASE("plan --step gives the steps that the run took, or refuses") {
  const Trainer user;
  const std::string first = user.succeed("plan deck.yaml --step 2").out;
  user.complete("out", "train.stop_after=2");
  user.complete("out", "train.packs_per_step=3 output.keep_checkpoints=1");
  const std::string plan = "plan deck.yaml output.dir=out train.packs_per_step=3 --step 2 ";
  CHECK(user.succeed(plan).out == first);
  CHECK_THAT(user.sheaf(plan + "train.seed=1").err, ContainsSubstring("train.seed was 0"));
}

TEST_CASE("plan gives the steps, tokens and targets of the run") {
  const Trainer user;
  user.write("pairs.jsonl", "{\"prompt\": \"2 + 2 =\", \"completion\": \" 4\"}\n");
  const std::string keys = std::string("data.train=[train.jsonl,pairs.jsonl] ") +
                           GENERATE("", "train.epochs=null train.tokens=1000", "train.steps=3");
  const json plan = printed(user, "plan deck.yaml --json " + keys);
  user.complete("out", keys);
  const std::vector<json> steps = user.metrics("out");
  int tokens = 0;
  int targets = 0;
  for (const json& step : steps) {
    CHECK(step.at("total_tokens") == (tokens += step.at("tokens").get<int>()));
    targets += step.at("targets").get<int>();
  }
  CHECK(std::tuple(plan.at("steps"), plan.at("tokens"), plan.at("targets")) ==
        std::tuple(steps.size(), tokens, targets));
  CHECK(steps.back().at("epoch") == (keys.ends_with(' ') ? 2 : 1));
}

TEST_CASE("a warm-up that outlasts the run and idle ranks are pointed out") {
  const Trainer user;
  CHECK_THAT(user.complete("plain") + user.succeed("plan deck.yaml --ranks 4").out,
             !ContainsSubstring("warning"));
  CHECK_THAT(user.complete("out", "optimizer.warmup_steps=100"),
             ContainsSubstring("warm-up of 100 steps outlasts"));
  CHECK_THAT(user.succeed("plan deck.yaml --ranks 16").out,
             ContainsSubstring("12 of 16 data-parallel ranks are idle"));
  CHECK_THAT(user.succeed("plan deck.yaml parallel.pipeline=2 train.packs_per_step=1").out,
             ContainsSubstring("idle for 50% of a step"));
}

TEST_CASE("the metrics count the experts that no token chose") {
  const Trainer user;
  user.write("train.jsonl", "{\"input_ids\": [7]}\n{\"input_ids\": [7, 7]}\n");
  // The first step is one token, which takes 2 of the 4 experts in each of the 2 layers.
  user.complete("out",
                "packing.policy=greedy packing.max_sequences=1 train.packs_per_step=1 data.shuffle=false");
  const json step = user.metrics("out").front();
  CHECK(step.at("dead_experts") == 4);
  CHECK(step.at("expert_load") == 2);
}

TEST_CASE("layers below those that train have no dead experts, and cost only their forward pass") {
  const Trainer user;
  user.write("train.jsonl", "{\"input_ids\": [7]}\n{\"input_ids\": [7, 7]}\n");
  const auto flops = [&](const std::string& dir, const std::string& keys) {
    user.complete(
        dir,
        "packing.policy=greedy packing.max_sequences=1 train.packs_per_step=1 data.shuffle=false " + keys);
    const json step = user.records(dir + "/metrics.jsonl").front();
    return step.at("tflops").get<double>() * step.at("step_ms").get<double>() * 1e9;
  };
  const double whole = flops("whole", "");
  const double layer = whole - flops("one", "model.num_hidden_layers=1 model.layer_types=[full_attention]");
  // Of a product's three parts the layer loses two. The step has no target, so the head has none to lose.
  const double frozen = flops("out", "'train.freeze=[\"*embed*\", \"*layers.0.*\"]'");
  CHECK(frozen == Catch::Approx(whole - 2 * layer / 3));
  CHECK(user.metrics("out").front().at("dead_experts") == 2);
}

}  // namespace
}  // namespace sheaf::test
