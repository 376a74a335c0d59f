#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cmath>
#include <numeric>

#include "session.hpp"
#include "support/rig.hpp"

namespace sheaf::test {
namespace {

const std::string bias_name = "model.layers.2.mlp.gate.e_score_correction_bias";
const std::vector<std::vector<Index>> packs{{0, 1}, {2}, {3, 4}};

TEST_CASE("a router's bias moves against the loads of all of a step's passes") {
  Session session(fixture_deck("glm4_moe"),
                  {"model.router_bias_rate=0.03125", "train.packs_per_step=3", "train.packs_per_pass=1",
                   GENERATE("precision=fp32", "precision=bf16"),
                   GENERATE("train.recompute=false", "train.recompute=true")});
  std::vector<float> expected = session.weights().at(bias_name);
  const Index experts = std::ssize(expected);
  for (int step = 0; step < 3; ++step) {
    session.step(packs, 1e-3);
    const auto loads = device().download(session.engine().rank().model.loads.previous(2), experts);
    const double mean = std::accumulate(loads.begin(), loads.end(), 0.0) / static_cast<double>(experts);
    REQUIRE(mean == 241.0 * 3 / 8);  // the rows, times top-k over the experts
    for (Index e = 0; e < experts; ++e) expected[e] += loads[e] < mean ? 0.03125F : -0.03125F;
    CHECK(session.weights().at(bias_name) == expected);
  }
  CHECK(!session.gradients().contains(bias_name));
}

TEST_CASE("a router's bias stays without a rate, when frozen, and in a step that is held back") {
  const Overrides keys =
      GENERATE(Overrides{}, Overrides{"model.router_bias_rate=0.1", "train.freeze=['*.gate.*']"},
               Overrides{"model.router_bias_rate=0.1"});
  const bool diverges = keys.size() == 1;
  Session session(fixture_deck("glm4_moe"), keys + Overrides{"train.packs_per_step=3"});
  const std::vector<float> before = session.weights().at(bias_name);
  for (Index token = 0; diverges && token < 67; ++token) set_embedding(session, token, NAN);
  CHECK(session.step(packs, 1e-3).applied == !diverges);
  evaluate(session.engine(), session.corpus());
  CHECK(same_bits(session.weights().at(bias_name), before));
}

}  // namespace
}  // namespace sheaf::test
