#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <numeric>

#include "kernels/adamw.hpp"
#include "session.hpp"
#include "support/rig.hpp"

namespace sheaf::test {
namespace {

TEST_CASE("moments in bf16 follow changes far below their last bit") {
  constexpr Index count = 4096;
  const IndexRange range = GENERATE(IndexRange{0, count}, IndexRange{3, count - 5});
  constexpr int steps = 400;
  const AdamwSettings settings{0.999, 0.9995, 1e-8};
  Rig rig;
  const auto row = [&](auto value) {
    using T = decltype(value);
    return Matrix{rig.array(std::vector<T>(count, value)), dtype_of<T>, 1, count, count};
  };
  const AdamwGroup group{.weights = {row(0.0F)},
                         .gradient = static_cast<float*>(row(0.0F).data),
                         .mean = row(Bf16(-1.0F)),
                         .variance = row(Bf16(1.0F)),
                         .stretch = {range}};
  auto* const totals = rig.array(std::vector<StepTotals>(1));
  for (int step = 1; step <= steps; ++step) {
    const StepTotals now{.updates = step, .applied = 1};
    device().upload<StepTotals>(totals, {&now, 1});
    adamw(device(), settings, totals, group);
  }
  for (const auto& [moment, expected] : {std::pair(group.mean, -std::pow(settings.beta1, steps)),
                                         std::pair(group.variance, std::pow(settings.beta2, steps))}) {
    // Each value walks at random by at most 2⁻⁹ a step, so by 0.04 in all, and their mean by 0.0006.
    const std::vector<float> values = read(moment.col_range(range.first, range.count));
    CHECK(std::ranges::count_if(read(moment), [](float value) { return std::abs(value) == 1; }) ==
          count - range.count);
    CHECK(std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(range.count) ==
          Catch::Approx(expected).margin(0.002));
    CHECK(std::ranges::max(values) - std::ranges::min(values) < 0.35F);
    CHECK(std::ranges::max(values) > std::ranges::min(values));
  }
}

TEST_CASE("moments in bf16 are those in fp32 to their last bit, in half of the memory") {
  const std::string optimizer = GENERATE("adamw", "muon");
  const Overrides keys{"optimizer.name=" + optimizer, GENERATE("precision=fp32", "precision=bf16")};
  const std::string deck = fixture_deck(GENERATE("qwen3_5_moe", "qwen3_5_vl"));
  Session exact(deck, keys);
  Session rounded(deck, keys + Overrides{"optimizer.moments=bf16"});
  for (Session* session : {&exact, &rounded}) session->step({{0, 1, 2, 3, 4}}, 1e-2);
  // The first update reads only zeros.
  check_close(rounded.weights(), exact.weights(), 1e-6);
  const std::vector<float> expected = exact.moments();
  const std::vector<float> moments = rounded.moments();
  REQUIRE(moments.size() == expected.size());
  CHECK(std::ranges::equal(moments, expected,
                           [](float a, float b) { return std::abs(a - b) <= 0x1p-7F * std::abs(b); }));
  CHECK(2 * rounded.engine().rank().memory.bytes(Owner::moments) ==
        Catch::Approx(exact.engine().rank().memory.bytes(Owner::moments)).epsilon(0.05));
}

}  // namespace
}  // namespace sheaf::test
