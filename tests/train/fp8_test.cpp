#include "support/fp8.hpp"

#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_exception.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <numeric>
#include <sheaf/error.hpp>

#include "core/random.hpp"
#include "session.hpp"

namespace sheaf::test {
namespace {

using Catch::Matchers::ContainsSubstring;

Session wide_session(bool routed, const Overrides& more, const std::vector<Document>& documents) {
  return {hybrid_deck(routed), fp8_sizes(routed) + more, documents};
}

std::string described(Session& session) {
  std::string text;
  describe_run(session.engine().deck(), session.engine().rank(),
               [&](std::string_view line) { text.append(line).append("\n"); });
  return text;
}

TEST_CASE("fp8 is refused where the backend lacks it") {
  if (make_backend("auto", device())->hardware().fp8) SKIP("this backend has fp8");
  CHECK_THROWS_MATCHES(Session(hybrid_deck(), {"precision=fp8"}, {{1, 2}}), InputError,
                       Catch::Matchers::MessageMatches(ContainsSubstring("fp8 needs the cuda backend") &&
                                                       ContainsSubstring("use precision: bf16")));
}

TEST_CASE("a step in emulated MXFP8 matches one in fp32, and recomputation changes no bit of it") {
  const bool routed = GENERATE(false, true);
  const std::vector<Document> documents = learnable_documents(4, 100, 1);
  // Every row takes every expert, so no rounding changes the routing. The epsilon is explained below.
  Overrides keys{"backend=portable", "model.rms_norm_eps=1e-3", "train.packs_per_step=2"};
  if (routed) keys.emplace_back("model.num_experts_per_tok=4");
  Session exact(hybrid_deck(routed), keys + Overrides{"precision=fp32"}, documents);
  Session rounded(hybrid_deck(routed), keys + Overrides{"precision=fp8"}, documents);
  Session again(hybrid_deck(routed), keys + Overrides{"precision=fp8", "train.recompute=true"}, documents);
  CHECK_THAT(described(rounded), ContainsSubstring(routed ? "experts: portable (MXFP8, emulated)"
                                                          : "128 → 384: portable (MXFP8, emulated)"));
  const double loss = exact.step({{0, 1}, {2, 3}}).loss_sum;
  CHECK(std::abs(rounded.step({{0, 1}, {2, 3}}).loss_sum / loss - 1) < 0.01);
  // A gradient has met at most nine products on the way up, and nine on the way down.
  check_close(rounded.gradients(), exact.gradients(), std::sqrt(18) * fp8_forward_error);
  again.poison();
  again.step({{0, 1}, {2, 3}});
  check_same_bits(again.gradients(), rounded.gradients());
}

TEST_CASE("a model that is too small to gain from fp8 runs in bf16, and says so") {
  fp8_backend();
  const std::vector<Document> documents = learnable_documents(2, 100, 1);
  Session asked(hybrid_deck(false), {"precision=fp8"}, documents);
  Session plain(hybrid_deck(false), {"precision=bf16"}, documents);
  CHECK_THAT(described(asked), ContainsSubstring("linear 128 → 384: cuda in bf16, since it is too small"));
  CHECK(asked.step({{0, 1}}).loss_sum == plain.step({{0, 1}}).loss_sum);
  check_same_bits(asked.gradients(), plain.gradients());
}

TEST_CASE("a step in fp8 matches the portable one in fp32, to the formats' rounding") {
  fp8_backend();
  const std::vector<Document> documents = learnable_documents(4, 500, 1);
  // A fresh delta mixer forgets at once, so its normed output is the sign of q · k times v. Any rounding
  // flips some signs. This epsilon makes that norm smooth.
  const std::string smooth = "model.rms_norm_eps=1e-3";
  Session exact = wide_session(false, {"backend=portable", "precision=fp32", smooth}, documents);
  Session rounded = wide_session(false, {"precision=fp8", smooth}, documents);
  CHECK_THAT(described(rounded), ContainsSubstring("cuda in fp8 on") && ContainsSubstring("head: cuda (fp8"));
  CHECK(rounded.engine().rank().model.operations.fp8_share(Part::products) == 1);
  const double loss = exact.step({{0, 1}, {2, 3}}).loss_sum;
  CHECK(std::abs(rounded.step({{0, 1}, {2, 3}}).loss_sum / loss - 1) < 0.01);
  // A gradient has met at most nine products on the way up, and nine on the way down.
  check_close(rounded.gradients(), exact.gradients(), 3 * std::hypot(fp8_forward_error, fp8_gradient_error));
}

// Rounding errors are large beside 10%, but nearly orthogonal to a gradient: one of relative size e changes
// the norm by only e² / 2. A row that picks another expert changes it as little. A wrong scale changes it in
// full.
TEST_CASE("an MoE's gradients in fp8 have the norms of fp32's, which a scale that is 10% off would change") {
  fp8_backend();
  std::vector<Document> documents;
  for (const Index length : {3000, 17, 1111, 2500, 640}) {
    const Random random(length);
    for (std::uint64_t i = 0; std::int32_t& token : documents.emplace_back(length))
      token = static_cast<std::int32_t>(random.bits(i++) % 4096);
  }
  const Overrides keys{"model.layer_types=[full_attention,full_attention]"};
  Session exact = wide_session(true, keys + Overrides{"backend=portable", "precision=fp32"}, documents);
  Session rounded = wide_session(true, keys + Overrides{"precision=fp8"}, documents);
  CHECK_THAT(described(rounded), ContainsSubstring("grouped products, wgmma, fp8") &&
                                     ContainsSubstring("head: cuda (fp8") &&
                                     ContainsSubstring("→ 1024: cuda (fp8)"));
  const double loss = exact.step({{0, 1, 2}, {3, 4}}).loss_sum;
  // The logits' variance is about 0.4, and half of it is in a loss of 8.5. So 10% on them would add 0.5%.
  CHECK(std::abs(rounded.step({{0, 1, 2}, {3, 4}}).loss_sum / loss - 1) < 0.002);

  const auto dot = [](const std::vector<float>& a, const std::vector<float>& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0, std::plus<double>(),
                              std::multiplies<double>());
  };
  const Tensors gradients = rounded.gradients();
  for (const auto& [name, expected] : exact.gradients()) {
    const std::vector<float>& got = gradients.at(name);
    const double ratio = std::sqrt(dot(got, got) / dot(expected, expected));
    const double cosine = dot(got, expected) / (ratio * dot(expected, expected));
    CAPTURE(name, ratio, cosine);
    CHECK(cosine > 0.9);
    // Errors are orthogonal only over many values.
    if (expected.size() >= 1024) CHECK(std::abs(ratio - 1) < 0.04);
  }
}

TEST_CASE("adapters on weights that are held in fp8 get fp32's gradients, to the formats' rounding") {
  fp8_backend();
  const std::vector<Document> documents = learnable_documents(4, 2000, 1);
  const Overrides keys{"model.layer_types=[full_attention,full_attention]", "lora.rank=8",
                       "lora.targets=[q_proj,v_proj,o_proj,gate_up_proj,down_proj]"};
  Session exact = wide_session(true, keys + Overrides{"backend=portable", "precision=fp32"}, documents);
  Session rounded = wide_session(true, keys + Overrides{"precision=fp8"}, documents);
  CHECK_THAT(described(rounded),
             ContainsSubstring("wgmma, held in fp8") && ContainsSubstring("(fp8, held so)"));
  CHECK(rounded.engine().rank().memory.bytes(Owner::weights) <
        exact.engine().rank().memory.bytes(Owner::weights) * 2 / 5);
  // B starts at zero, and A has no gradient until it has moved.
  exact.step({{0, 1}, {2, 3}}, 1e-3);
  for (std::size_t i = 0; const Parameter& parameter : exact.engine().rank().model.parameters.all()) {
    const Parameter& other = rounded.engine().rank().model.parameters.all().at(i++);
    if (parameter.trainable)
      set_weights(device(), other.weights, parameter.floats(), parameter.value().stride);
  }
  rounded.poison();
  const double loss = exact.step({{0, 1}, {2, 3}}).loss_sum;
  CHECK(std::abs(rounded.step({{0, 1}, {2, 3}}).loss_sum / loss - 1) < 0.01);
  check_close(rounded.gradients(), exact.gradients(), 3 * std::hypot(fp8_forward_error, fp8_gradient_error));
}

TEST_CASE("with images and multi-token prediction, a step in fp8 matches the portable one in fp32") {
  fp8_backend();
  const Overrides keys =
      encoder_keys() + synthetic_images(500) + Overrides{"model.rms_norm_eps=1e-3", "train.mtp_weight=0.3"};
  Session exact = wide_session(false, keys + Overrides{"backend=portable", "precision=fp32"}, {});
  Session rounded = wide_session(false, keys + Overrides{"precision=fp8"}, {});
  CHECK_THAT(described(rounded),
             ContainsSubstring("head: cuda (fp8") && ContainsSubstring("vision attention: cuda"));
  const StepResult expected = exact.step({{0, 1}, {2, 3}});
  const StepResult result = rounded.step({{0, 1}, {2, 3}});
  CHECK(std::abs(result.loss_sum / expected.loss_sum - 1) < 0.01);
  CHECK(std::abs(result.mtp_loss_sum / expected.mtp_loss_sum - 1) < 0.01);
  // The multi-token layer adds four products each way.
  check_close(rounded.gradients(), exact.gradients(),
              std::sqrt(13) * std::hypot(fp8_forward_error, fp8_gradient_error));
}

TEST_CASE("in fp8, graphs, recomputation and NaN in the activation memory change no bit") {
  fp8_backend();
  const bool routed = GENERATE(false, true);
  const std::vector<Document> documents = learnable_documents(18, 1000, 2);
  const auto train = [&](const Overrides& more, bool poisoned) {
    Session session = wide_session(routed, more + Overrides{"precision=fp8"}, documents);
    std::vector<double> losses;
    for (Index first = 0; first < 18; first += 3) {
      if (poisoned) session.poison();
      const StepResult result = session.step({{first}, {first + 1, first + 2}}, 3e-4);
      losses.insert(losses.end(),
                    {result.gradient_norm, result.loss_sum / static_cast<double>(result.targets)});
    }
    return losses;
  };
  const std::vector<double> eager = train({"graphs=none"}, false);
  REQUIRE(eager.back() < eager[1] / 2);  // so a stale copy of a weight would show
  CHECK(train({"graphs=step"}, true) == eager);
  CHECK(train({"graphs=[attn,moe_router,mlp]", "train.recompute=true"}, true) == eager);
}

TEST_CASE("in fp8, a step with a non-finite gradient is not applied, and leaves nothing behind") {
  fp8_backend();
  const std::vector<Document> documents{{1, 2, 3, 4}, {5, 200, 7}};
  Session session = wide_session(true, {"precision=fp8"}, documents);
  const StepResult before = session.step({{0}});
  set_embedding(session, 200, INFINITY);
  CHECK_FALSE(session.step({{1}}, 1e-2).applied);
  const StepResult after = session.step({{0}});
  CHECK((after.applied && after.loss_sum == before.loss_sum && after.gradient_norm == before.gradient_norm));
}

}  // namespace
}  // namespace sheaf::test
