#include <catch2/generators/catch_generators.hpp>

#include "ranks_session.hpp"
#include "support/fp8.hpp"

namespace sheaf::test {
namespace {

// A weight's gradient has its blocks along the rows, so its rounding depends on the layout.
TEST_CASE("in emulated MXFP8, ranks equal one rank to the format's rounding") {
  const Layout layout = GENERATE(Layout{.data = 2, .expert = 2}, Layout{.context = 2, .pipeline = 2});
  // Every row takes every expert, so no rounding changes the routing.
  const Overrides keys{"backend=portable", "precision=fp8", "model.num_experts_per_tok=4",
                       "model.rms_norm_eps=1e-3", "train.packs_per_step=2"};
  const std::vector<Document> documents = learnable_documents(4, 100, 1);
  const RanksSession ranks(hybrid_deck(), layout, keys, documents);
  if (!ranks) return;
  const auto reference = alone(hybrid_deck(), keys, documents);
  const double loss = reference->step({{0, 1}, {2, 3}}).loss_sum;
  ranks->poison();
  CHECK(std::abs(ranks->step({{0, 1}, {2, 3}}).loss_sum / loss - 1) < 1e-3);
  const Tensors gradients = reference->gradients();
  check_close(ranks.whole(ranks->gradients(), gradients), gradients, 2 * fp8_forward_error);
}

}  // namespace
}  // namespace sheaf::test
