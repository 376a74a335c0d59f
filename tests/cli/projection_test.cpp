#include <fmt/core.h>

#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "cli/user.hpp"

namespace sheaf::test {
namespace {

using Catch::Approx;
using Catch::Matchers::ContainsSubstring;
using nlohmann::json;

constexpr const char* model =
    "deck.yaml model.num_experts=32 model.num_attention_heads=2 model.num_key_value_heads=2 "
    "model.linear_num_key_heads=2 model.linear_num_value_heads=2 data.train=null data.eval=null "
    "data.synthetic.mean=50 ";

TEST_CASE("a projection runs each stage of any layout with the plan's memory, and adds up its passes") {
  const auto [layout, stages] = GENERATE(table<std::string, std::size_t>(
      {{"{expert: 8}", 1}, {"{pipeline: 2, expert: 4}", 2}, {"{context: 2, tensor: 2, expert: 2}", 1}}));
  CAPTURE(layout);
  const User user;
  const std::string keys =
      fmt::format("{} 'parallel={}' train.packs_per_step=80 train.packs_per_pass=1 --ranks 8", model, layout);
  CHECK_THAT(user.succeed("bench " + keys + " --steps 2 --json out.json").out,
             ContainsSubstring("A projection") && ContainsSubstring("Exposed communication"));
  const json result = json::parse(user.read("out.json"));
  const json plan = json::parse(user.succeed("plan " + keys + " --layouts 0 --json").out);
  const json& own = result.at("settings").at(0);
  REQUIRE(own.at("stages").size() == stages);
  double slowest = 0;
  for (std::size_t stage = 0; stage < stages; ++stage) {
    CHECK(own.at("stages").at(stage).at("memory_bytes").get<double>() ==
          plan.at("stages").at(stage).at("peak_bytes").get<double>() -
              plan.at("runtime_bytes").get<double>());
    slowest = std::max(slowest, own.at("stages").at(stage).at("pass_ms").get<double>());
  }
  CHECK(own.at("ms").get<double>() >= result.at("passes").get<double>() * slowest * (1 - 1e-9));
  CHECK(own.at("redone") == 0);
  CHECK(own.at("tokens_per_s_per_rank").get<double>() * 8 * own.at("ms").get<double>() ==
        Approx(1e3 * result.at("tokens").get<double>()));
}

TEST_CASE("a projection's rank gets the load that was asked for, and overflows as a real one would") {
  const User user;
  const auto setting_with = [&](const std::string& options) {
    user.succeed(
        fmt::format("bench {} parallel.expert=4 packing.token_budget=1024 train.packs_per_step=8 --ranks 4 "
                    "--steps 2 --deck-only --json out.json {}",
                    model, options));
    return json::parse(user.read("out.json")).at("settings").at(0);
  };
  const json loads = setting_with("--load 1.5 --worst-load 2.5").at("stages").at(0).at("loads");
  CHECK(loads.at(0).get<double>() == Approx(2.5).margin(0.1));
  CHECK(loads.at(1).get<double>() == Approx(0.5).margin(0.1));
  CHECK(setting_with("--load 3.5 parallel.expert_capacity=1.2").at("redone") > 0);
}

TEST_CASE("a projection refuses what it cannot model") {
  const auto [options, message] = GENERATE(table<std::string, std::string>(
      {{"--ranks 3 parallel.expert=2", "This would work"},
       {"--ranks 2 parallel.expert=2 --load 3", "parallel.expert is 2"},
       {"--ranks 4 parallel.expert=4 --load 2 --worst-load 1", "is below --load"},
       {"--ranks 2 --in-node 0", "above 0"},
       {"--ranks 2 --chart a.svg", "--chart"},
       {"--ranks 2 --json deck.yaml", "stays as it is"},
       {"--ranks 2 model.hidden_size=1000000 model.vocab_size=10000000", "does not fit"},
       {"--latency 5", "give --ranks"}}));
  CAPTURE(options);
  const Outcome outcome = User().sheaf("bench deck.yaml " + options);
  CHECK(outcome.status == 2);
  CHECK_THAT(outcome.err, ContainsSubstring(message));
}

}  // namespace
}  // namespace sheaf::test
