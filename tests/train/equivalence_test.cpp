// Ways to run a step that must not change its result.

#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include "backend/registry.hpp"
#include "session.hpp"
#include "support/rig.hpp"

namespace sheaf::test {
namespace {

using Catch::Approx;

const std::vector<Document> documents = learnable_documents(40, 120, 1);

void add_scaled(Tensors& sums, const Tensors& terms, double factor) {
  for (const auto& [name, values] : terms) {
    std::vector<float>& sum = sums[name];
    sum.resize(values.size());
    for (std::size_t i = 0; i < values.size(); ++i) sum[i] += static_cast<float>(factor * values[i]);
  }
}

TEST_CASE("a packed step equals its documents run alone") {
  const std::string model = GENERATE("qwen3_5_moe", "qwen3_moe", "llama");
  const std::string backend = GENERATE(from_range(backend_names()));
  const std::string alignment = GENERATE("1", "8");
  CAPTURE(model, backend, alignment);
  Session session(fixture_deck(model), {"backend=" + backend, "precision=fp32", "packing.token_budget=280",
                                        "packing.alignment=" + alignment});
  const std::vector<std::vector<Index>> pack{{3, 0, 1, 4, 2}};
  const Batch batch = session.batch(pack);
  const double packed_loss = session.step(pack).loss_sum;
  const std::vector<float> packed_tokens = session.engine().token_losses();
  const Tensors packed = session.gradients();

  double loss = 0;
  Tensors alone;
  for (std::size_t slot = 0; const Index document : pack[0]) {
    loss += session.step({{document}}).loss_sum;
    add_scaled(alone, session.gradients(),
               static_cast<double>(session.batch({{document}}).own_targets) /
                   static_cast<double>(batch.own_targets));
    const Piece piece = batch.microbatches[0].pieces[slot++];
    const std::vector<float> tokens = session.engine().token_losses();
    CHECK(relative_error(std::span(packed_tokens).subspan(piece.first_row, piece.length),
                         std::span(tokens).first(piece.length)) < 1e-5);
  }
  CHECK(packed_loss == Approx(loss).epsilon(1e-6));
  check_close(packed, alone, 2e-5);
}

TEST_CASE("passes, static shapes and empty packs change nothing, with the router losses on") {
  const std::string backend = GENERATE(from_range(backend_names()));
  const std::string balance = GENERATE("aux_loss", "seq_aux_loss");
  const Overrides common{"backend=" + backend,           "precision=fp32",
                         "train.packs_per_step=4",       "model.router_aux_loss_coef=0.5",
                         "model.router_z_loss_coef=0.1", "model.router_balance_loss=" + balance};
  // Packs with very different numbers of targets: a mean of their means would show.
  const std::vector<std::vector<Index>> packs{{3, 1}, {2, 0}, {4}};
  Session reference(fixture_deck("qwen3_5_moe"), common + Overrides{"train.packs_per_pass=4"});
  const StepResult expected = reference.step(packs);

  const Overrides other = GENERATE(Overrides{"train.packs_per_pass=1"}, Overrides{"train.packs_per_pass=2"},
                                   Overrides{"train.packs_per_pass=2", "packing.static=false"});
  CAPTURE(backend, balance, other);
  Session session(fixture_deck("qwen3_5_moe"), common + other);
  const StepResult result = session.step(packs);
  CHECK(result.loss_sum == Approx(expected.loss_sum).epsilon(1e-6));
  CHECK(result.router_loss == Approx(expected.router_loss).epsilon(1e-6));
  check_close(session.gradients(), reference.gradients(), 1e-5);

  // The step's router loss is the mean over its packs, weighted by their tokens.
  double weighted = 0;
  for (const std::vector<Index>& pack : packs) {
    weighted += session.step({pack}).router_loss * static_cast<double>(session.batch({pack}).tokens);
  }
  CHECK(result.router_loss ==
        Approx(weighted / static_cast<double>(session.batch(packs).tokens)).epsilon(1e-6));
}

TEST_CASE("NaN in the activation memory, an earlier step and recomputation change no bit") {
  const std::string backend = GENERATE(from_range(backend_names()));
  const std::string precision = GENERATE("fp32", "bf16");
  const std::string model = GENERATE("hybrid", "qwen3_5", "qwen3_moe");
  const std::string is_static = GENERATE("true", "false");
  CAPTURE(backend, precision, model, is_static);
  const bool hybrid = model == "hybrid";
  const auto make = [&](const Overrides& more) {
    return Session(
        hybrid ? hybrid_deck() : fixture_deck(model),
        more + Overrides{"backend=" + backend, "precision=" + precision, "packing.static=" + is_static,
                         "packing.alignment=2", "train.packs_per_step=2", "train.packs_per_pass=1"},
        hybrid ? documents : std::vector<Document>{});
  };
  const std::vector<std::vector<Index>> packs{{0, 1}, {3, 4}};
  Session reference = make({});
  const StepResult expected = reference.step(packs);
  REQUIRE(expected.applied);

  const auto check = [&](Session& session) {
    const StepResult result = session.step(packs);
    CHECK(result.loss_sum == expected.loss_sum);
    CHECK(result.router_loss == expected.router_loss);
    check_same_bits(session.gradients(), reference.gradients());
  };
  Session session = make({});
  session.poison();
  check(session);
  session.step({{2}, {1, 3, 4}});
  check(session);
  Session recomputed = make({"train.recompute=true"});
  recomputed.poison();
  check(recomputed);
  CHECK(recomputed.engine().rank().memory.total() < session.engine().rank().memory.total());
}

constexpr const char* gpt_oss_deck = R"(
model: {model_type: gpt_oss, vocab_size: 256, hidden_size: 128, intermediate_size: 192, num_hidden_layers: 2,
        num_attention_heads: 2, num_key_value_heads: 1, num_local_experts: 4, sliding_window: 20}
packing: {token_budget: 256, max_sequences: 6}
optimizer: {lr: 3.0e-3}
train: {steps: 3}
)";

TEST_CASE("every backend's step matches the portable one in fp32, to bf16 rounding") {
  const std::string backend = GENERATE(from_range(backend_names()));
  // Dense, or with all experts for each token, since rounding can change a fresh router's choices. The fast
  // kernels take these sizes, and not the fixtures'.
  const auto [deck, family] = GENERATE(
      table<std::string, Overrides>({{hybrid_deck(false), {}},
                                     {hybrid_deck(false),
                                      {"model.model_type=qwen4_text", "model.output_gate_type=sigmoid",
                                       "model.hc_lowrank=16", "model.indexer_budget=64"}},
                                     {gpt_oss_deck, {}}}));
  CAPTURE(backend, deck, family);
  const auto gradients = [&deck = deck, &family = family](const std::string& name,
                                                          const std::string& precision) {
    Session session(deck,
                    family + Overrides{"backend=" + name, "precision=" + precision, "train.packs_per_step=2"},
                    documents);
    session.step({{0, 1}, {2, 3}});
    return session.gradients();
  };
  const Tensors exact = gradients("portable", "fp32");
  check_close(gradients(backend, "fp32"), exact, 1e-4);
  check_close(gradients(backend, "bf16"), exact, 4e-2);
}

TEST_CASE("forward and backward passes repeat bit for bit") {
  const std::string seed = GENERATE("0", "1", "2");
  // A GPU has more ways to differ, and needs enough rows to keep all of its multiprocessors busy.
  const int runs = Device::is_host() ? 3 : 100;
  const Index budget = Device::is_host() ? 256 : 16384;
  Session session(hybrid_deck(),
                  {"precision=bf16", "train.seed=" + seed, "packing.token_budget=" + std::to_string(budget)},
                  learnable_documents(6, budget / 6, std::stoi(seed)));
  const auto bits = [&] {
    session.step({{0, 1, 2, 3, 4, 5}});
    Tensors values = session.gradients();
    values["token losses"] = session.engine().token_losses();
    return values;
  };
  const Tensors first = bits();
  for (int run = 1; run < runs; ++run) check_same_bits(bits(), first);
}

TEST_CASE("evaluation gives the training step's loss, and changes nothing") {
  const std::string backend = GENERATE(from_range(backend_names()));
  const Overrides overrides{"backend=" + backend, "precision=fp32"};
  Session plain(fixture_deck("qwen3_5_moe"), overrides);
  Session evaluated(fixture_deck("qwen3_5_moe"), overrides);
  const EvalMetrics metrics = evaluate(evaluated.engine(), evaluated.corpus());
  const std::vector<StepMetrics> steps = plain.run();
  CHECK(metrics.loss == Approx(steps[0].loss).epsilon(1e-6));
  CHECK(metrics.targets == steps[0].targets);
  evaluated.run();
  check_same_bits(evaluated.weights(), plain.weights());
}

}  // namespace
}  // namespace sheaf::test
