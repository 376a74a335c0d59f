#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "user.hpp"

namespace sheaf::test {

using Catch::Matchers::ContainsSubstring;

TEST_CASE("check needs no deck, and prints its table on standard output") {
  const User user;
  const Outcome outcome = user.succeed("check");
  CHECK(outcome.err.empty());
  CHECK_THAT(outcome.out, ContainsSubstring("bound") && ContainsSubstring("delta mixer") &&
                              ContainsSubstring("checks hold") && !ContainsSubstring("MISS"));

  const Outcome unknown = user.sheaf("check --backend tpu");
  CHECK(unknown.status == 2);
  CHECK_THAT(unknown.err, ContainsSubstring("portable"));
}

}  // namespace sheaf::test
