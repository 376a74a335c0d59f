#include "tools/plan/absent_world.hpp"

#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <numeric>
#include <set>

#include "support/rig.hpp"

namespace sheaf::test {
namespace {

using Catch::Approx;

std::vector<int> ranks_from(int count, int step) {
  std::vector<int> ranks(count);
  for (int i = 0; i < count; ++i) ranks[i] = i * step;
  return ranks;
}

void all_to_all(Communicator& group, void* from, void* to, Index part) {
  const auto parts_of = [&](void* data) {
    std::vector<Transfer> parts(group.size());
    for (int peer = 0; peer < group.size(); ++peer)
      parts[peer] = {peer, data != nullptr ? static_cast<std::byte*>(data) + peer * part : nullptr, part};
    return parts;
  };
  group.exchange(parts_of(from), parts_of(to));
}

TEST_CASE("absent ranks' links take the time of their rates") {
  const Device absent(DeviceInfo{});
  const AbsentWorld world(0, 32, "none");
  constexpr Index part = 1'000'000'000;
  const auto seconds = [&](const std::vector<int>& ranks, bool is_ring) {
    AbsentGroup group(world, absent, ranks);
    is_ring ? group.all_gather(nullptr, nullptr, part) : all_to_all(group, nullptr, nullptr, part);
    return group.sent.seconds - 20e-6;
  };
  CHECK(seconds(ranks_from(8, 1), false) == Approx(7.0 / 350));
  CHECK(seconds(ranks_from(16, 1), false) == Approx(8.0 / 45));
  CHECK(seconds(ranks_from(4, 8), true) == Approx(3.0 / 45));
  CHECK(seconds(ranks_from(8, 4), true) == Approx(7.0 / 90));
  CHECK(seconds(ranks_from(32, 1), true) == Approx(31.0 / 350));
}

TEST_CASE("each absent rank sends what this one sends to itself") {
  const int ranks = GENERATE(2, 19);
  const Index part = GENERATE(1, 1003, 40'000);
  const AbsentWorld world(0, ranks, "none", {.are_free = GENERATE(false, true)});
  AbsentGroup group(world, device(), ranks_from(ranks, 1));
  Rig rig;
  std::vector<std::int32_t> values(ranks * part);
  std::iota(values.begin(), values.end(), 0);
  std::int32_t* const from = rig.array(values);
  for (std::int32_t& value : values) value %= static_cast<std::int32_t>(part);
  for (const bool gathers : {false, true}) {
    auto* const to = static_cast<std::int32_t*>(rig.poisoned(4 * ranks * part));
    gathers ? group.all_gather(from, to, 4 * part) : all_to_all(group, from, to, 4 * part);
    CHECK((device().download(to, ranks * part) == values));
  }
}

TEST_CASE("forced routing gives the first rank its load, and each row different experts") {
  constexpr Index rows = 4000;
  const auto [routing, expected] = GENERATE(table<ForcedRouting, double>(
      {{{256, 8, 8, 1}, 1}, {{256, 8, 8, 2.5F}, 2.5}, {{6, 6, 3, 3}, 1}, {{8, 2, 4, 4}, 4}}));
  Rig rig;
  const Choices choices{rig.array(std::vector<std::int32_t>(rows * routing.top_k))};
  force_choices(device(), choices, rows, routing, 3);
  const std::vector<std::int32_t> chosen = device().download(choices.expert, rows * routing.top_k);
  Index own = 0;
  Index distinct = 0;
  for (auto row = chosen.begin(); row != chosen.end(); row += routing.top_k) {
    for (const std::int32_t expert : std::set(row, row + routing.top_k)) {
      distinct += expert >= 0 && expert < routing.experts ? 1 : 0;
      own += expert < routing.experts / routing.ranks ? 1 : 0;
    }
  }
  CHECK(distinct == std::ssize(chosen));
  CHECK(static_cast<double>(own * routing.ranks) / static_cast<double>(distinct) ==
        Approx(expected).epsilon(0.04));
}

}  // namespace
}  // namespace sheaf::test
