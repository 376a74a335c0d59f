// The head takes only the rows that have a target.

#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include "backend/registry.hpp"
#include "core/random.hpp"
#include "data/forwarding_corpus.hpp"
#include "session.hpp"
#include "support/fp8.hpp"
#include "support/rig.hpp"

namespace sheaf::test {
namespace {

using Catch::Approx;

/// Each position draws a number in [0, 1), and keeps its target if that is in [low, high). A document's first
/// never does, so that both heads of multi-token prediction have as many targets.
class Masked final : public ForwardingCorpus {
 public:
  Masked(const Corpus& inner, double low, double high) : ForwardingCorpus(inner), low_(low), high_(high) {}

  void read(Index document, Index offset, std::span<std::int32_t> tokens,
            std::span<std::int32_t> targets) const override {
    ForwardingCorpus::read(document, offset, tokens, targets);
    const Random random = Random(13).fork(document);
    for (Index i = 0; i < std::ssize(tokens); ++i) {
      const double drawn = static_cast<double>(random.bits(offset + i) >> 11) * 0x1p-53;
      if (offset + i == 0 || drawn < low_ || drawn >= high_) targets[i] = no_target;
    }
  }

 private:
  double low_;
  double high_;
};

/// Two full packs of two uneven documents.
StepResult masked_step(Session& session, double low, double high, double learning_rate = 0,
                       PartListener* listener = nullptr) {
  Engine& engine = session.engine();
  const Index rows = engine.deck().packing.token_budget;
  std::vector<Pack> packs(2);
  packs[0].segments = {{0, 0, rows - 37}, {1, 0, 37}};
  packs[1].segments = {{2, 0, rows / 3}, {3, 0, rows - rows / 3}};
  session.poison();
  engine.submit(make_batch(Masked(session.corpus(), low, high), engine.batch_layout(), packs), learning_rate,
                listener);
  return engine.collect();
}

const Overrides two_passes{"data.synthetic={mean: 30000, sigma: 0, max: 30000}", "train.packs_per_step=2",
                           "train.packs_per_pass=1"};

/// A step's loss is a mean over its targets, so steps that share the targets out add up to the whole one.
/// That one is dense enough for the head to take all rows.
void check_shares_add_up(Session& session, double loss_tolerance, double gradient_tolerance) {
  const StepResult whole = masked_step(session, 0, 1);
  const std::vector<float> whole_losses = session.engine().token_losses();
  const Tensors whole_gradients = session.gradients();

  std::vector<float> losses(whole_losses.size());
  Tensors gradients;
  double mtp_loss = 0;
  constexpr std::array bounds{0.0, 0.0, 0.01, 0.26, 1.0};  // the first share has no target at all
  for (std::size_t i = 0; i + 1 < bounds.size(); ++i) {
    const StepResult share = masked_step(session, bounds.at(i), bounds.at(i + 1));
    std::ranges::transform(losses, session.engine().token_losses(), losses.begin(), std::plus());
    mtp_loss += share.mtp_loss_sum;
    const float weight = static_cast<float>(share.targets) / static_cast<float>(whole.targets);
    for (const auto& [name, values] : session.gradients()) {
      std::vector<float>& sum = gradients[name];
      sum.resize(values.size());
      for (std::size_t j = 0; j < sum.size(); ++j) sum[j] += weight * values[j];
    }
  }
  CHECK(relative_error(losses, whole_losses) <= loss_tolerance);
  CHECK(mtp_loss == Approx(whole.mtp_loss_sum).epsilon(loss_tolerance));
  check_close(gradients, whole_gradients, gradient_tolerance);
}

TEST_CASE("the head's picked rows add up to the losses and gradients of all rows") {
  const std::string backend = GENERATE(from_range(backend_names()));
  const auto [model, keys] = GENERATE(table<std::string, Overrides>(
      {{"llama", {}},
       {"llama", {"train.freeze=['*lm_head*', '*embed_tokens*']", "packing.static=false"}},
       {"granitemoe", {}},  // which scales its logits
       {"mtp_tied", {"train.mtp_weight=0.5"}}}));
  CAPTURE(backend, model, keys);
  Session session(fixture_deck(model),
                  Overrides{"backend=" + backend, "precision=fp32", "data.train=null"} + two_passes + keys);
  check_shares_add_up(session, 1e-6, 2e-5);
}

/// A GPU's head takes these rows in two chunks.
Overrides two_chunks() { return fp8_sizes(false) + Overrides{"packing.token_budget=20480"} + two_passes; }

/// A fresh delta mixer's gradients for its decay nearly cancel, so rounding would decide them.
const std::string attention_only = "model.layer_types=[full_attention,full_attention]";

TEST_CASE("the head's picked rows add up in bf16") {
  const std::string backend = GENERATE(from_range(backend_names()));
  CAPTURE(backend);
  Session session(hybrid_deck(false),
                  Overrides{"backend=" + backend, "precision=bf16", "train.mtp_weight=0.5", attention_only} +
                      (backend == "cuda" ? two_chunks() : two_passes));
  check_shares_add_up(session, 1e-3, 3e-2);
}

TEST_CASE("the head's picked rows add up in fp8") {
  fp8_backend();
  Session session(hybrid_deck(false), two_chunks() + Overrides{"precision=fp8", attention_only});
  REQUIRE(session.engine().rank().model.operations.fp8_share(Part::head) == 1);
  check_shares_add_up(session, 1e-3, 3 * std::hypot(fp8_forward_error, fp8_gradient_error));
}

TEST_CASE("the head's picked rows give eager's bits under graphs, whatever their number") {
  if (!make_backend("auto", device())->can_capture()) SKIP("no backend of this build captures graphs");
  const std::string precision = GENERATE("bf16", "fp8");
  const std::string mtp = GENERATE("0", "0.5");
  CAPTURE(precision, mtp);
  if (precision == "fp8") fp8_backend();
  const auto train = [&](const std::string& graphs) {
    Session session(hybrid_deck(false), two_chunks() + Overrides{"precision=" + precision, "graphs=" + graphs,
                                                                 "train.mtp_weight=" + mtp});
    Tensors trace;
    for (const double share : {0.25, 1.0, 0.0, 0.6, 0.001, 0.9, 0.25}) {
      const StepResult result = masked_step(session, 0, share, 1e-4);
      CHECK((result.applied || share == 0));
      std::ranges::copy(session.engine().token_losses(), std::back_inserter(trace["token losses"]));
      trace["MTP losses"].push_back(static_cast<float>(result.mtp_loss_sum));
    }
    CHECK((session.engine().graphs().replays() > 0) == (graphs != "none"));
    trace.merge(session.weights());
    return trace;
  };
  const Tensors eager = train("none");
  for (const char* graphs : {"step", "[attn,mlp]"}) check_same_bits(train(graphs), eager);
}

TEST_CASE("the head's picked rows are whole tiles, and all rows if few would be left out") {
  const MicrobatchShape shape{.packs = 2, .pack_rows = 8192};
  for (const auto& [targets, rows] : std::initializer_list<std::pair<Index, Index>>{
           {0, 256}, {4096, 4096}, {4097, 4352}, {15360, 15360}, {15361, 16384}, {16384, 16384}})
    CHECK(shape.head_rows(targets, 16384) == rows);

  struct HeadBytes final : PartListener {
    void enqueued(Part part, Index bytes) override { total += part == Part::head ? bytes : 0; }
    void step_enqueued() override {}
    Index total = 0;
  } all, none;
  Session session(hybrid_deck(false), two_passes + Overrides{"precision=fp32", "graphs=none"});
  masked_step(session, 0, 1, 0, &all);
  masked_step(session, 0, 0, 0, &none);
  CHECK(all.total - none.total == 2 * (256 - 16) * 128 * 4);  // the input that two passes do not read
}

TEST_CASE("the head's FLOPs count only for targets") {
  const bool has_mtp = GENERATE(false, true);
  const auto first_step = [&](const std::string& masked) {
    return Session(hybrid_deck(false),
                   {"data.synthetic={mean: 100, sigma: 0, masked: " + masked + "}", "train.steps=1",
                    has_mtp ? "train.mtp_weight=0.5" : "train.mtp_weight=0"})
        .run()
        .front();
  };
  const StepMetrics plain = first_step("0");
  const StepMetrics chat = first_step("0.75");
  REQUIRE((plain.tokens == 200 && plain.targets == 198 && chat.targets == 50));
  constexpr double per_target = 6 * 128 * 256;
  CHECK(chat.part_flops.at(static_cast<std::size_t>(Part::head)) ==
        Approx(per_target * (has_mtp ? 100 : 50)));
  CHECK(plain.flops - chat.flops == Approx(per_target * (198 - 50 + (has_mtp ? 196 - 50 : 0))));
}

}  // namespace
}  // namespace sheaf::test
