#include "train/inputs.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "ranks_session.hpp"

namespace sheaf::test {
namespace {

using Catch::Matchers::ContainsSubstring;

TEST_CASE("ranks that read different data or decks all refuse to start") {
  const std::unique_ptr<World> ranks = sub_world(3);
  if (!ranks) return;
  std::vector<Document> documents = documents_of({30, 40});
  documents[1][39] = ranks->rank() == 2 ? 1 : 2;
  CHECK_THROWS_WITH(Session(odd_deck(), {}, documents, ranks.get()),
                    ContainsSubstring("rank 2 does not have the same data"));

  const TempDir folder;
  const auto check = [&](const std::string& lr) {
    check_same_deck(*ranks,
                    load_deck(folder.write("deck.yaml", odd_deck()), {"data.train=a", "optimizer.lr=" + lr}));
  };
  CHECK_NOTHROW(check("1"));
  CHECK_THROWS_WITH(check(ranks->rank() == 1 ? "2" : "1"),
                    ContainsSubstring("rank 1 does not have the same deck"));
}

}  // namespace
}  // namespace sheaf::test
