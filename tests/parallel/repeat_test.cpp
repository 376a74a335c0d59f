// On the fast kernels: repeats and graphs give the same bits, and context and expert ranks one rank's result.

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include "backend/registry.hpp"
#include "check/experts.hpp"
#include "ranks_session.hpp"
#include "support/fp8.hpp"
#include "support/rig.hpp"

namespace sheaf::test {
namespace {

// Two of each head, for two tensor ranks.
const Overrides wide{"precision=bf16", "model.num_key_value_heads=2", "model.linear_num_key_heads=2",
                     "packing.token_budget=704", "train.packs_per_pass=1"};

Overrides routed_wide() { return wide + Overrides{"model.moe_intermediate_size=128"}; }

/// Its sizes suit every backend. Each row takes every expert, so that rounding changes no choice.
constexpr const char* gpt_oss_deck = R"(
model: {model_type: gpt_oss, vocab_size: 256, hidden_size: 128, intermediate_size: 80, num_hidden_layers: 2,
  num_attention_heads: 4, num_key_value_heads: 2, head_dim: 64, sliding_window: 100,
  num_local_experts: 4, num_experts_per_tok: 4}
data: {shuffle: false}
packing: {policy: greedy, token_budget: 704, max_sequences: 6}
optimizer: {lr: 3.0e-3, schedule: constant}
train: {steps: 3}
)";

void check_nothing_declined(const RanksSession& ranks) {
  for (const Operations::Choice& choice : ranks->engine().rank().model.operations.choices())
    CHECK(choice.declined.empty());
}

/// Forward and backward repeat bit for bit, whatever the padding holds.
void check_repeats(const Layout& layout, int runs, int seeds) {
  for (int seed = 0; seed < seeds; ++seed) {
    CAPTURE(layout.keys(), seed);
    const RanksSession ranks(
        hybrid_deck(), layout,
        routed_wide() + Overrides{"packing.alignment=8", "train.seed=" + std::to_string(seed)},
        documents_of({698}, seed));
    if (!ranks) return;
    check_nothing_declined(ranks);
    const auto bits = [&] {
      ranks->step({{0}});
      std::vector<float> values = ranks->engine().token_losses();
      for (const Bucket& bucket : ranks->engine().rank().sharding.buckets()) {
        std::ranges::copy(device().download(bucket.own_grad, bucket.weights.own.count),
                          std::back_inserter(values));
      }
      return values;
    };
    const std::vector<float> first = bits();
    int equal = 1;
    const int total = Device::is_host() ? 2 : runs;  // a GPU has more ways to differ, and the time
    for (int run = 1; run < total; ++run) {
      ranks->poison();
      equal += same_bits(bits(), first) ? 1 : 0;
    }
    CHECK(equal == total);
  }
}

TEST_CASE("steps repeat on two context ranks") { check_repeats({.context = 2}, 100, 3); }

TEST_CASE("steps repeat on four context ranks") { check_repeats({.context = 4}, 100, 3); }

TEST_CASE("steps repeat on four context ranks times two tensor ranks") {
  check_repeats({.context = 4, .tensor = 2}, 10, 1);
}

void check_to_rounding(const std::string& deck, const Layout& layout, Overrides keys) {
  const std::string backend = GENERATE(from_range(backend_names()));
  CAPTURE(layout.keys(), backend);
  keys.push_back("backend=" + backend);
  const std::vector<Document> documents = documents_of({499, 5, 200});
  const RanksSession ranks(deck, layout, keys, documents);
  if (!ranks) return;
  check_nothing_declined(ranks);
  const auto gradients = [&](const Overrides& overrides) {
    const auto session = alone(deck, overrides, documents);
    session->step({{0, 1, 2}});
    return session->gradients();
  };
  const Tensors rounded = gradients(keys);
  keys.front() = "precision=fp32";
  keys.pop_back();
  const Tensors exact = gradients(keys);
  ranks->step({{0, 1, 2}});
  for (const auto& [name, values] : ranks.whole(ranks->gradients(), exact)) {
    INFO(name);
    CHECK(relative_error(values, exact.at(name)) <=
          2 * std::max(relative_error(rounded.at(name), exact.at(name)), 0x1p-8));
  }
}

TEST_CASE("context, tensor and pipeline ranks equal one to bf16 rounding, on every backend") {
  const Layout layout =
      GENERATE(Layout{.context = 2}, Layout{.tensor = 2}, Layout{.pipeline = 2}, Layout{.context = 4});
  check_to_rounding(hybrid_deck(false), layout, wide);
}

TEST_CASE("windows, sinks and experts with biases on two ranks equal one to bf16 rounding") {
  const Layout layout = GENERATE(Layout{.context = 2, .expert = 2}, Layout{.tensor = 2});
  check_to_rounding(gpt_oss_deck, layout, {"precision=bf16"});
}

// With one layer the router's input has one rank's bits, so every row picks the same experts, and no
// difference is left but rounding.
TEST_CASE("expert ranks equal one to bf16 rounding, on every backend") {
  const auto [layout, capacity] = GENERATE(table<Layout, std::string>(
      {{{.data = 2, .expert = 2}, "2"}, {{.data = 4, .expert = 4}, "4"}, {{.data = 4, .expert = 2}, "0.2"}}));
  const std::string backend = GENERATE(from_range(backend_names()));
  CAPTURE(layout.data, layout.keys(), capacity, backend);
  const std::vector<Document> documents = documents_of({499, 5, 200, 1, 333, 64, 704, 130});
  const std::vector<std::vector<Index>> packs{{0, 1, 2}, {3}, {4, 5}, {6}, {7}};
  const bool clamps = GENERATE(false, true);  // at a limit that many values reach
  CAPTURE(clamps);
  const std::string deck = clamps ? gpt_oss_deck : hybrid_deck();
  // The keys' bias has a gradient that nearly cancels, so the experts' bound does not hold for it.
  const Overrides keys =
      (clamps ? Overrides{"precision=bf16", "model.num_local_experts=8", "model.swiglu_limit=0.3",
                          "model.attention_bias=false"}
              : routed_wide() + Overrides{"model.layer_types=[full_attention]", "model.num_experts=8"}) +
      Overrides{"model.num_hidden_layers=1", "model.num_experts_per_tok=3", "train.packs_per_step=5",
                "train.packs_per_pass=1", "backend=" + backend};
  const RanksSession ranks(deck, layout, keys + Overrides{"parallel.expert_capacity=" + capacity}, documents);
  if (!ranks) return;
  check_nothing_declined(ranks);
  const auto one = alone(deck, keys, documents);
  const StepResult expected = one->step(packs);
  ranks->poison();
  const StepResult result = ranks->step(packs);
  CHECK(result.redone == (capacity == "0.2"));
  CHECK(std::abs(result.loss_sum / expected.loss_sum - 1) < 1e-4);
  const Tensors gradients = one->gradients();
  check_close(ranks.whole(ranks->gradients(), gradients), gradients, check::experts_bound(DType::bf16));
}

// Only the experts are large enough for fp8, so here too every row picks the same ones.
TEST_CASE("expert ranks in fp8 equal one rank in bf16 to the formats' rounding") {
  fp8_backend();
  const std::string capacity = GENERATE("2", "0.2");
  CAPTURE(capacity);
  const std::vector<Document> documents = documents_of({2499, 5, 1200, 1, 333, 4096});
  const std::vector<std::vector<Index>> packs{{0, 1, 2}, {3, 4}, {5}};
  const Overrides keys{"model.num_hidden_layers=1", "model.layer_types=[full_attention]",
                       "model.hidden_size=1024",    "model.moe_intermediate_size=1024",
                       "model.num_experts=8",       "model.num_experts_per_tok=3",
                       "packing.token_budget=4096", "train.packs_per_step=3",
                       "train.packs_per_pass=1"};
  const RanksSession ranks(
      hybrid_deck(), {.data = 2, .expert = 2},
      keys + Overrides{"precision=fp8", "parallel.expert_waves=2", "parallel.expert_capacity=" + capacity},
      documents);
  if (!ranks) return;
  CHECK(ranks->engine().rank().model.operations.fp8_share(Part::experts) == 1);
  const auto one = alone(hybrid_deck(), keys + Overrides{"precision=bf16"}, documents);
  const double loss = one->step(packs).loss_sum;
  ranks->poison();
  const StepResult result = ranks->step(packs);
  CHECK(result.redone == (capacity == "0.2"));
  CHECK(std::abs(result.loss_sum / loss - 1) < 0.002);
  const Tensors gradients = one->gradients();
  check_close(ranks.whole(ranks->gradients(), gradients), gradients, check::fp8_experts_bound());
}

TEST_CASE("delaying either queue changes no bit, and nor does turning overlap off") {
  const auto [layout, option] = GENERATE(table<Layout, std::string>(
      {{{.data = 2, .expert = 2}, "train.recompute=false"},
       {{.data = 4, .expert = 4}, "parallel.expert_capacity=0.5"},
       {{.data = 2, .context = 2, .expert = 2}, "train.recompute=true"},
       {{.context = 2, .pipeline = 2, .expert = 2}, "model.tie_word_embeddings=true"}}));
  const std::vector<Document> documents = learnable_documents(30, 100, 5);
  const auto train = [&](std::optional<Queue> delayed, const std::string& overlap) {
    // Before the engine is made, so that its graphs hold the delays.
    device().delay(delayed);
    const RanksSession ranks(
        hybrid_deck(), layout,
        routed_wide() + Overrides{option, "parallel.overlap=" + overlap, "parallel.expert_waves=2",
                                  "packing.token_budget=128", "train.packs_per_step=6", "train.steps=2"},
        documents);
    if (ranks) {
      ranks->poison();
      ranks->run();
    }
    device().delay({});
    return ranks ? ranks->weights() : Tensors{};
  };
  CAPTURE(layout.data, layout.keys(), option);
  const Tensors in_turn = train({}, "false");
  check_same_bits(train(Queue::compute, "true"), in_turn);
  check_same_bits(train(Queue::messages, "true"), in_turn);
}

TEST_CASE("a step has the same bits before a redo and in the rounds that follow one") {
  const std::vector<Document> documents = documents_of({600, 650, 90, 70});
  const RanksSession ranks(
      hybrid_deck(), {.data = 2, .expert = 2},
      routed_wide() + Overrides{"train.packs_per_step=2", "parallel.expert_capacity=0.3"}, documents);
  if (!ranks) return;
  CHECK_FALSE(ranks->step({{2}, {3}}).in_rounds);
  const Tensors before = ranks->gradients();
  CHECK(ranks->step({{0}, {1}}).redone);
  const StepResult after = ranks->step({{2}, {3}});
  CHECK((after.in_rounds && !after.redone));
  check_same_bits(ranks->gradients(), before);
}

TEST_CASE("graphs with their collectives give eager's bits") {
  if (!make_backend("auto", device())->can_capture() || !world().can_capture())
    SKIP("this build cannot capture graphs");
  const Layout layout =
      GENERATE(Layout{.context = 2}, Layout{.data = 2, .expert = 2}, Layout{.pipeline = 2},
               Layout{.pipeline = 2, .tensor = 2}, Layout{.pipeline = 2, .virtual_stages = 2},
               Layout{.context = 2, .shard = true});
  const std::vector<Document> documents = learnable_documents(50, 300, 5);
  const auto train = [&](const std::string& graphs) {
    CAPTURE(layout.keys(), graphs);
    const RanksSession ranks(hybrid_deck(), layout,
                             routed_wide() + with_layers(layout.virtual_stages > 1 || layout.shard ? 4 : 2) +
                                 Overrides{"graphs=" + graphs, "train.packs_per_step=3", "train.steps=3",
                                           "model.tie_word_embeddings=true"},
                             documents);
    if (!ranks) return Tensors{};
    check_nothing_declined(ranks);
    std::vector<float> losses;
    for (const StepMetrics& step : ranks->run()) losses.push_back(static_cast<float>(step.loss));
    CHECK((ranks->engine().graphs().replays() > 0) == (graphs != "none"));
    Tensors trace = ranks->weights();
    trace["losses"] = losses;
    return trace;
  };
  const Tensors eager = train("none");
  check_same_bits(train("step"), eager);
  check_same_bits(train("[attn,moe_router,moe_preprocess]"), eager);
}

}  // namespace
}  // namespace sheaf::test
