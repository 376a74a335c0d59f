#include "checkpoint/hf/expert_order.hpp"

#include <catch2/catch_test_macros.hpp>
#include <numeric>

namespace sheaf::test {
namespace {

TEST_CASE("interleaved experts are read in Sheaf's order and back, in ranges of any size") {
  constexpr Index experts = 3;
  constexpr Index width = 2;
  constexpr Index inputs = 19;
  const ExpertOrder order({.interleaves_experts = true}, "model.layers.0.mlp.experts.gate_up_proj",
                          {experts, 2 * width, inputs});
  CHECK(order.stored_shape() == std::vector{experts, inputs, 2 * width});
  const TensorReader own = order.to_own(
      [](Index first, std::span<float> values) { std::iota(values.begin(), values.end(), first); });
  const TensorReader back = order.to_stored(own);

  std::vector<float> expected;
  for (Index expert = 0; expert < experts; ++expert) {
    for (const Index column : {0, 2, 1, 3}) {
      for (Index input = 0; input < inputs; ++input)
        expected.push_back(static_cast<float>((expert * inputs + input) * 2 * width + column));
    }
  }
  for (const Index size : {1, 7, 76, 100, 228}) {
    for (Index first = 0; first < std::ssize(expected); first += size) {
      std::vector<float> values(std::min(size, std::ssize(expected) - first));
      own(first, values);
      REQUIRE(std::ranges::equal(values, std::span(expected).subspan(first, values.size())));
      back(first, values);
      for (Index i = first; const float value : values) REQUIRE(value == static_cast<float>(i++));
    }
  }
}

}  // namespace
}  // namespace sheaf::test
