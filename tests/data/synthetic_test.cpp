#include <algorithm>
#include <cmath>

#include "workspace.hpp"

namespace sheaf::test {

TEST_CASE("synthetic lengths are lognormal with the given mean, and clamped") {
  constexpr int count = 100'000;
  const auto free = synthetic_corpus({2048, 1.1, 1, 1 << 30}, 10, 7);
  const auto clamped = synthetic_corpus({2048, 1.1, 512, 4096}, 10, 7);
  double sum = 0;
  double below_median = 0;
  int differences = 0;
  for (Index document = 0; document < count; ++document) {
    const Index length = free->length(document);
    sum += static_cast<double>(length);
    below_median += length < 1118 ? 1 : 0;  // 2048 exp(-1.1^2 / 2)
    differences += clamped->length(document) != std::clamp<Index>(length, 512, 4096) ? 1 : 0;
  }
  // Four standard errors.
  CHECK(std::abs(sum / count - 2048) < 40);
  CHECK(std::abs(below_median / count - 0.5) < 0.0064);
  CHECK(differences == 0);
  for (const Index mean : {5, 8, 1000, 2048}) {
    CHECK(synthetic_corpus({static_cast<double>(mean), 0, 1, 9999}, 10, 7)->length(3) == mean);
  }
}

TEST_CASE("synthetic tokens are uniform, and depend on seed, document and position alone") {
  const auto read = [](std::uint64_t seed, Index document, Index offset, Index count) {
    std::pair<Ids, Ids> out{Ids(count), Ids(count)};
    synthetic_corpus({7000, 0, 1, 7000}, 7, seed)->read(document, offset, out.first, out.second);
    return out;
  };
  const Index last = synthetic_corpus({7000, 0, 1, 7000}, 7, 0)->documents() - 1;
  REQUIRE(last == (Index{1} << 40) - 1);
  const auto [tokens, targets] = read(1, last, 0, 7000);
  CHECK(std::ranges::max(tokens) == 6);
  for (int id = 0; id < 7; ++id) CHECK(std::abs(std::ranges::count(tokens, id) - 1000) < 120);
  CHECK(std::equal(tokens.begin() + 1, tokens.end(), targets.begin()));
  CHECK(targets.back() == no_target);
  CHECK(read(1, last, 100, 2) == std::pair(Ids{tokens[100], tokens[101]}, Ids{tokens[101], tokens[102]}));
  CHECK(read(2, last, 0, 7000).first != tokens);
  CHECK(read(1, last - (Index{1} << 32), 0, 7000).first != tokens);
}

}  // namespace sheaf::test
