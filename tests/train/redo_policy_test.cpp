#include "engine/redo_policy.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <functional>

#include "core/random.hpp"

namespace sheaf::test {
namespace {

struct Counts {
  Index redone = 0;
  Index in_rounds = 0;
};

Counts run(Index steps, const std::function<bool(Index)>& is_crowded) {
  RedoPolicy policy;
  Counts counts;
  for (Index step = 0; step < steps; ++step) {
    const Overflow overflow{.crowded = is_crowded(step) ? 1.0 : 0.0};
    const bool redone = overflow.crowded != 0 && !policy.rounds().recomputes();
    if (redone) policy.widen(overflow);
    counts.redone += redone ? 1 : 0;
    counts.in_rounds += policy.rounds().recomputes() ? 1 : 0;
    policy.finish(overflow, redone, true);
    REQUIRE(counts.redone <= step / 100 + 1);
  }
  return counts;
}

TEST_CASE("redo: one step in 100 at most, however often steps are crowded") {
  const double chance = GENERATE(0.02, 0.5, 1.0);
  const Counts counts = run(2000, [&](Index step) { return Random(1).uniform(step) < chance; });
  CHECK(counts.redone > 0);
  CHECK((counts.redone == 1 || chance < 1));
}

TEST_CASE("redo: a rare overflow slows only the next step") {
  const Counts counts = run(2000, [](Index step) { return step % 500 == 499 && step < 1900; });
  CHECK(counts.redone == 3);
  CHECK(counts.in_rounds == 6);
}

}  // namespace
}  // namespace sheaf::test
