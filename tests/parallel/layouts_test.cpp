// A layout changes speed and memory, and nothing else.

#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <numeric>

#include "core/random.hpp"
#include "ranks_session.hpp"
#include "support/rig.hpp"

namespace sheaf::test {
namespace {

using Catch::Approx;
using Packs = std::vector<std::vector<Index>>;

// Among them documents shorter than 2 × CP, and a pack in which most ranks hold no row.
const std::vector<Document> documents = documents_of({70, 1, 3, 66, 2, 131, 13, 21, 5, 9, 2, 100});
const Packs packs{{0, 1, 2, 3}, {4}, {5, 6}, {7, 8, 9, 10}, {11}};

/// Loss and every raw gradient of one step.
void check_step(const std::string& deck, const Layout& layout, const Overrides& overrides,
                const std::vector<Document>& data, const Packs& step, const Overrides& only_on_ranks = {},
                bool redone = false) {
  CAPTURE(layout.data, layout.keys(), overrides);
  const RanksSession ranks(deck, layout, overrides + only_on_ranks, data);
  if (!ranks) return;
  const auto reference = alone(deck, overrides, data);
  const StepResult expected = reference->step(step);
  ranks->poison();
  const StepResult result = ranks->step(step);
  CHECK(result.applied);
  CHECK((result.redone || !redone));
  CHECK(result.targets == expected.targets);
  CHECK(result.loss_sum == Approx(expected.loss_sum).epsilon(1e-6));
  CHECK(result.mtp_targets == expected.mtp_targets);
  CHECK(result.mtp_loss_sum == Approx(expected.mtp_loss_sum).epsilon(1e-6));
  CHECK(result.router_loss == Approx(expected.router_loss).epsilon(1e-6));
  CHECK(result.gradient_norm == Approx(expected.gradient_norm).epsilon(1e-5));
  const Tensors gradients = reference->gradients();
  check_close(ranks.whole(ranks->gradients(), gradients), gradients, 1e-5);
}

TEST_CASE("loss and every gradient equal one rank's") {
  const Layout layout = GENERATE(
      Layout{.data = 2}, Layout{.data = 3}, Layout{.context = 2}, Layout{.context = 3}, Layout{.context = 8},
      Layout{.pipeline = 2}, Layout{.pipeline = 3}, Layout{.tensor = 2}, Layout{.data = 2, .expert = 2},
      Layout{.context = 4, .tensor = 2}, Layout{.context = 2, .pipeline = 2, .expert = 2},
      Layout{.data = 2, .pipeline = 2, .tensor = 2},
      Layout{.data = 2, .context = 2, .tensor = 2, .expert = 2});
  check_step(odd_deck(), layout, {}, documents, packs);
}

TEST_CASE("interleaved stages equal one rank's") {
  const auto [layout, options, split] = GENERATE(table<Layout, Overrides, std::string>(
      {{{.pipeline = 2, .virtual_stages = 2}, {"train.recompute=true"}, "[1,3,2,0]"},
       {{.pipeline = 2, .virtual_stages = 3}, {"model.tie_word_embeddings=true"}, "null"},
       {{.pipeline = 3, .virtual_stages = 2}, {"train.mtp_weight=0.5", "packing.static=false"}, "null"},
       {{.pipeline = 2}, {"train.mtp_weight=0.5", "train.recompute=true"}, "[6,0]"},
       {{.data = 2, .pipeline = 2, .expert = 2, .virtual_stages = 2},
        {"lora.rank=2", "model.router_balance_loss=global_aux_loss"},
        "null"},
       {{.context = 2, .pipeline = 2, .tensor = 2, .virtual_stages = 3},
        {"train.freeze=['*embed_tokens*', '*.layers.[012].*']"},
        "null"}}));
  check_step(odd_deck(), layout, with_layers(6) + options, documents, packs,
             {"parallel.stage_layers=" + split});
}

TEST_CASE("sharded weights equal one rank's, whichever queue is late") {
  const auto [layout, options] = GENERATE(table<Layout, Overrides>(
      {{{.data = 2, .shard = true}, {}},
       {{.context = 3, .shard = true}, {"train.recompute=true", "model.tie_word_embeddings=true"}},
       {{.tensor = 2, .shard = true}, {"packing.static=false"}},
       {{.data = 2, .context = 2, .expert = 2, .shard = true}, {"lora.rank=2"}},
       {{.data = 2, .tensor = 2, .shard = true},
        {"train.freeze=['*embed_tokens*', '*.layers.0.*', '*.k_proj.*']"}},
       {{.data = 2, .pipeline = 2, .expert = 2, .virtual_stages = 2, .shard = true},
        {"train.mtp_weight=0.5"}}}));
  device().delay(GENERATE(Queue::compute, Queue::messages));
  check_step(odd_deck(), layout, with_layers(5) + options + Overrides{"train.packs_per_pass=1"}, documents,
             packs);
  device().delay({});
}

TEST_CASE("multi-token prediction equals one rank's") {
  const auto [layout, option] = GENERATE(table<Layout, std::string>(
      {{{.context = 3}, "packing.static=false"},
       {{.context = 2}, "packing.alignment=4"},
       {{.pipeline = 3}, "train.recompute=true"},
       {{.context = 2, .tensor = 2}, "model.tie_word_embeddings=true"},
       {{.context = 2, .pipeline = 2, .expert = 2}, "model.tie_word_embeddings=true"},
       {{.data = 2, .pipeline = 2, .tensor = 2, .expert = 2}, "model.tie_word_embeddings=false"}}));
  check_step(odd_deck(), layout, {"train.mtp_weight=0.5", "packing.token_budget=152", option}, documents,
             packs);
}

TEST_CASE("ranks that hold different numbers of targets equal one rank") {
  const auto [layout, option] =
      GENERATE(table<Layout, std::string>({{{.context = 3}, "packing.alignment=4"},
                                           {{.tensor = 2}, "packing.static=false"},
                                           {{.context = 2, .tensor = 2}, "train.mtp_weight=0.5"},
                                           {{.data = 2, .pipeline = 2}, "train.mtp_weight=0.5"}}));
  check_step(
      odd_deck(), layout,
      {"data.synthetic={mean: 30, sigma: 1, max: 47, masked: 0.6}", "packing.token_budget=152", option}, {},
      packs);
}

TEST_CASE("random lengths, layouts and options equal one rank") {
  // After the draws with a deck of any depth come three for each fixture, of at least two layers.
  const std::vector<std::string> families{"mixtral", "glm4_moe", "deepseek_v3", "gpt_oss", "qwen4_moe"};
  const int draw = GENERATE(range(0, 31));
  const std::string model = draw < 16 ? "" : families.at(draw % families.size());
  CAPTURE(model);
  const Random random = Random(4).fork(draw);
  std::uint64_t drawn = 0;
  const auto below = [&](Index bound) { return static_cast<int>(random.bits(drawn++) % bound); };
  Layout layout;
  do {
    layout = {1 + below(3), 1 + below(5), 1 + below(model.empty() ? 4 : 2), 1 + below(2), 1 << below(3)};
  } while (layout.ranks() == 1 || layout.ranks() > 8 || layout.data * layout.context % layout.expert != 0);

  std::vector<Index> lengths;
  Packs step(1 + below(5));
  for (std::vector<Index>& pack : step) {
    for (int count = 1 + below(4); count > 0; --count) {
      pack.push_back(std::ssize(lengths));
      lengths.push_back(lengths.empty() ? (model.empty() ? 30 : 70) : 1 + below(below(2) == 0 ? 6 : 36));
    }
  }
  const auto one_of = [&](const std::vector<std::string>& choices) {
    return choices.at(below(std::ssize(choices)));
  };
  Overrides options{model.empty() ? "packing.token_budget=144" : "packing.token_budget=180",
                    "packing.alignment=" + one_of({"1", "1", "3", "4"}),
                    "packing.static=" + one_of({"true", "false"}),
                    "train.packs_per_pass=" + one_of({"1", "2"}),
                    "train.recompute=" + one_of({"true", "false"}),
                    "model.tie_word_embeddings=" + one_of({"true", "false"}),
                    "model.router_balance_loss=" + one_of({"aux_loss", "seq_aux_loss"})};
  if (layout.pipeline > 1 && model.empty()) layout.virtual_stages = 1 + below(2);
  layout.shard = below(2) == 0;
  const int stages = layout.pipeline * layout.virtual_stages;
  const Overrides layers = with_layers(std::max(4, stages + below(2)));
  options =
      options + (model.empty() ? layers
                               : Overrides{"model.tie_word_embeddings=null", "model.router_aux_loss_coef=0.1",
                                           "precision=fp32", "train.packs_per_step=5"});
  const std::vector<Document> data = documents_of(lengths, drawn);
  check_step(
      model.empty() ? odd_deck() : fixture_deck(model), layout, options, data, step,
      {"parallel.expert_waves=" + one_of({"1", "2", "5"}), "parallel.overlap=" + one_of({"true", "false"})});
}

TEST_CASE("a model from a folder equals one rank's, with uneven stages and a tied head") {
  const std::string model = GENERATE("qwen3_5", "qwen3_5_vl", "qwen3_5_moe", "qwen3_moe", "llama", "qwen2",
                                     "granitemoe", "sliding", "mistral");
  CAPTURE(model);
  const Overrides overrides{"precision=fp32", "train.packs_per_step=3"};
  const Packs step{{0, 1}, {2}, {3, 4}};
  check_step(fixture_deck(model), {.context = 2, .pipeline = 2}, overrides, {}, step);
  if (model.ends_with("moe") || model == "qwen2" || model == "sliding")
    check_step(fixture_deck(model), {.pipeline = 2, .tensor = 2}, overrides, {}, step);
  if (model == "sliding" || model == "mistral")
    check_step(fixture_deck(model), {.context = 7}, overrides, {}, step);
  if (model == "qwen3_5_moe") {
    check_step(fixture_deck(model), {.data = 5, .expert = 5}, overrides, {}, step);
    check_step(fixture_deck(model), {.pipeline = 2}, overrides, {}, step, {"parallel.stage_layers=[1,2]"});
  }
}

TEST_CASE("each further family equals one rank's, along every axis") {
  const std::string model =
      GENERATE("mixtral", "glm4_moe", "deepseek_v3", "moonlight", "gpt_oss", "qwen4_moe", "qwen4_vl");
  const auto [layout, option] = GENERATE(table<Layout, std::string>(
      {{{.context = 3, .pipeline = 2}, "packing.static=false"},
       {{.context = 2, .tensor = 2, .expert = 2}, "train.recompute=true"},
       {{.data = 2, .pipeline = 2, .tensor = 2, .expert = 2, .shard = true}, "train.packs_per_pass=1"}}));
  CAPTURE(model);
  check_step(fixture_deck(model), layout, {"precision=fp32", "train.packs_per_step=3", option}, {},
             {{0, 1}, {2}, {3, 4}});
}

TEST_CASE("routers' biases move as on one rank, also in steps that are redone") {
  const Layout layout = GENERATE(Layout{.data = 2, .context = 2, .tensor = 2, .expert = 4},
                                 Layout{.data = 2, .pipeline = 3, .expert = 2, .shard = true});
  const Overrides overrides{"precision=fp32", "train.packs_per_step=3", "model.router_bias_rate=0.01"};
  const RanksSession ranks(fixture_deck("glm4_moe"), layout,
                           overrides + Overrides{"parallel.expert_capacity=0.2"}, {});
  if (!ranks) return;
  const auto reference = alone(fixture_deck("glm4_moe"), overrides, {});
  const Packs step{{0, 1}, {2}, {3, 4}};
  for (int i = 0; i < 3; ++i) {
    const StepResult result = ranks->step(step, 1e-3);
    CHECK((result.redone || i > 0));
    CHECK(result.loss_sum == Approx(reference->step(step, 1e-3).loss_sum).epsilon(1e-5));
  }
  Tensors biases = reference->weights();
  std::erase_if(biases, [](const auto& entry) { return !entry.first.ends_with("correction_bias"); });
  REQUIRE(biases.size() == 2);
  check_same_bits(ranks.whole(ranks->weights(), biases), biases);
}

TEST_CASE("an adapter's gradients equal one rank's") {
  const auto [model, layout] =
      GENERATE(table<std::string, Layout>({{"qwen2", {.pipeline = 2, .tensor = 2}},
                                           {"qwen2", {.data = 2, .context = 3}},
                                           {"qwen3_5_moe", {.context = 3, .shard = true}},
                                           {"qwen3_5_moe", {.context = 3, .tensor = 2}},
                                           {"qwen3_5_moe", {.data = 5, .expert = 5}},
                                           {"qwen3_moe", {.data = 4, .tensor = 2, .expert = 2}},
                                           {"granitemoe", {.context = 3, .pipeline = 2, .expert = 3}},
                                           {"mixtral", {.data = 2, .tensor = 2, .expert = 2}},
                                           {"deepseek_v3", {.context = 3, .tensor = 2}},
                                           {"gpt_oss", {.context = 2, .tensor = 2, .expert = 2}},
                                           {"qwen4_moe", {.context = 3, .tensor = 2}},
                                           {"qwen3_5_vl", {.context = 2, .pipeline = 2, .tensor = 2}}}));
  const std::string adapter = (source_dir() / "tests/fixtures/adapters" / model).string();
  check_step(fixture_deck(model), layout,
             {"precision=fp32", "train.packs_per_step=3", "lora.from=" + adapter}, {}, {{0, 1}, {2}, {3, 4}});
}

TEST_CASE("with a part of each fused matrix frozen, and the first stage, gradients equal one rank's") {
  const Layout layout =
      GENERATE(Layout{.context = 3, .tensor = 2}, Layout{.data = 2, .pipeline = 3, .expert = 2});
  check_step(odd_deck(), layout,
             {"train.freeze=['*embed_tokens*', '*.layers.[01].*', '*.k_proj.*', '*.in_proj_z.*', "
              "'*.up_proj.*', '*.gate.weight']"},
             documents, packs);
}

TEST_CASE("698 tokens padded to 704 equal one context rank, as do 3 padded to 16") {
  const Layout layout{.context = GENERATE(2, 4)};
  const Overrides overrides{"packing.token_budget=704", "packing.alignment=16", "train.packs_per_step=1"};
  check_step(odd_deck(), layout, overrides, documents_of({698}), {{0}});
  check_step(odd_deck(), layout, overrides, documents_of({3}), {{0}});
}

TEST_CASE("when the experts' buffers overflow, the step is redone and loses no row") {
  const Layout layout =
      GENERATE(Layout{.data = 2, .expert = 2}, Layout{.context = 4, .pipeline = 2, .expert = 4});
  check_step(odd_deck(), layout, {}, documents, packs, {"parallel.expert_capacity=0.2"}, true);
  // Zero routers tie, so every row goes to the first experts, and the other ranks get none.
  const RanksSession ranks(odd_deck(), layout,
                           {"model.num_experts_per_tok=2", "parallel.expert_capacity=0.5"}, documents);
  if (!ranks) return;
  const auto reference = alone(odd_deck(), {"model.num_experts_per_tok=2"}, documents);
  for (Session* session : {ranks.operator->(), reference.get()}) {
    for (const Parameter& parameter : session->engine().rank().model.parameters.all()) {
      if (parameter.tensors.front().name.ends_with("mlp.gate.weight"))
        initialize_weights(device(), parameter.weights, {}, Random(0), 0, 0);
    }
  }
  const StepResult result = ranks->step(packs);
  CHECK(result.redone);
  CHECK(result.loss_sum == Approx(reference->step(packs).loss_sum).epsilon(1e-6));
  const Tensors gradients = reference->gradients();
  CHECK(std::ranges::max(gradients.at("model.layers.0.mlp.experts.7.up_proj.weight")) == 0);
  check_close(ranks.whole(ranks->gradients(), gradients), gradients, 1e-5);
}

TEST_CASE("a step that was already enqueued waits for the redo of the one before") {
  const Layout layout{.data = 2, .expert = 2};
  const Overrides overrides{"model.router_balance_loss=global_aux_loss"};
  const RanksSession ranks(odd_deck(), layout, overrides + Overrides{"parallel.expert_capacity=0.5"},
                           documents);
  if (!ranks) return;
  const auto reference = alone(odd_deck(), overrides, documents);
  const std::vector<Packs> steps{packs, {{4}, {8}}};  // the second alone would fit
  for (const Packs& step : steps) ranks->engine().submit(ranks->batch(step), 1e-2);
  for (const Packs& step : steps) {
    const StepResult result = ranks->engine().collect();
    CHECK(result.redone == (step == packs));
    CHECK(result.applied);
    CHECK(result.loss_sum == Approx(reference->step(step, 1e-2).loss_sum).epsilon(1e-5));
  }
  const Tensors weights = reference->weights();
  check_close(ranks.whole(ranks->weights(), weights), weights, 1e-4);
}

TEST_CASE("a whole run, with a short last step and evaluation, equals one rank's") {
  const Layout layout =
      GENERATE(Layout{.data = 4, .expert = 2}, Layout{.data = 2, .pipeline = 2, .tensor = 2},
               Layout{.data = 2, .context = 2, .expert = 2, .shard = true},
               Layout{.context = 2, .pipeline = 4, .expert = 2},
               Layout{.context = 2, .pipeline = 2, .virtual_stages = 2});
  const Overrides overrides{"packing.token_budget=110", "train.packs_per_step=3", "train.steps=4",
                            "model.tie_word_embeddings=true", "model.router_balance_loss=global_aux_loss"};
  CAPTURE(layout.keys());
  const RanksSession ranks(odd_deck(), layout, overrides, documents);
  if (!ranks) return;
  const auto reference = alone(odd_deck(), overrides, documents);
  const std::vector<StepMetrics> expected = reference->run();
  const std::vector<StepMetrics> steps = ranks->run();
  REQUIRE(steps.size() == expected.size());
  CHECK(expected[1].tokens == 171);  // the two packs that the first step left
  for (std::size_t i = 0; i < steps.size(); ++i) {
    CHECK(steps[i].targets == expected[i].targets);
    CHECK(steps[i].loss == Approx(expected[i].loss).epsilon(1e-5));
    CHECK(steps[i].aux_loss == Approx(expected[i].aux_loss).epsilon(1e-5));
    CHECK(steps[i].grad_norm == Approx(expected[i].grad_norm).epsilon(1e-4));
  }
  const Tensors weights = reference->weights();
  check_close(ranks.whole(ranks->weights(), weights), weights, 1e-4);
  CHECK(evaluate(ranks->engine(), ranks->corpus()).loss ==
        Approx(evaluate(reference->engine(), reference->corpus()).loss).epsilon(1e-5));
}

TEST_CASE("Muon's steps equal one rank's, with matrices that span shards and tensor ranks") {
  const auto [model, layout] =
      GENERATE(table<std::string, Layout>({{"llama", {.data = 7}},
                                           {"qwen3_5_moe", {.data = 3, .tensor = 2, .shard = true}},
                                           {"qwen2", {.data = 2, .pipeline = 2, .tensor = 2}},
                                           {"qwen3_5_moe", {.data = 5, .expert = 5}},
                                           {"qwen3_5_vl", {.context = 3, .tensor = 2}},
                                           {"qwen3_5_vl", {.data = 2, .context = 2, .pipeline = 2}}}));
  const Overrides overrides{"precision=fp32", "optimizer.name=muon"};
  CAPTURE(model, layout.data, layout.keys());
  const RanksSession ranks(fixture_deck(model), layout, overrides, {});
  if (!ranks) return;
  const auto reference = alone(fixture_deck(model), overrides, {});
  ranks->poison();
  CHECK(ranks->run().back().loss == Approx(reference->run().back().loss).epsilon(1e-5));
  const Tensors weights = reference->weights();
  check_close(ranks.whole(ranks->weights(), weights), weights, 1e-5);
}

const Overrides with_images = synthetic_images(72) + encoder_keys(true);
const Packs image_packs{{1, 2}, {0}, {3, 4}, {5, 6}, {7}};

TEST_CASE("with images, loss and every gradient equal one rank's, wherever they are encoded") {
  const Layout layout =
      GENERATE(Layout{.context = 2, .pipeline = 2}, Layout{.data = 4}, Layout{.context = 2, .tensor = 2},
               Layout{.data = 2, .context = 3}, Layout{.data = 2, .pipeline = 2, .tensor = 2});
  const Overrides keys =
      GENERATE(Overrides{"train.packs_per_pass=1"}, Overrides{"mdp=false", "packing.static=false"},
               Overrides{"vision.balance=replica", "train.packs_per_pass=2", "packing.alignment=3",
                         "packing.token_budget=150", "vision.recompute=true"});
  check_step(odd_deck(), layout, with_images + keys, {}, image_packs);
}

TEST_CASE("multi-token prediction with images equals one rank's") {
  check_step(odd_deck(), {.context = 2, .pipeline = 2, .tensor = 2},
             with_images + Overrides{"train.mtp_weight=0.5"}, {}, image_packs);
  check_step(odd_deck(), {.data = 2, .pipeline = 2, .virtual_stages = 2, .shard = true},
             with_images + Overrides{"train.mtp_weight=0.5"}, {}, image_packs);
}

TEST_CASE("MDP evens out the ranks' images, and an image's rows go to each rank that holds some") {
  const bool mdp = GENERATE(true, false);
  const RanksSession ranks(odd_deck(), {.context = 2, .pipeline = 2},
                           with_images + Overrides{mdp ? "mdp=true" : "mdp=false"}, {});
  if (!ranks) return;
  const Mesh& mesh = ranks->engine().rank().mesh();
  const ImageBatch images = ranks->batch(image_packs).images;
  double load = 0;
  for (const ImageItem& item : images.items) load += static_cast<double>(item.patches());
  CHECK((load > 0) == (mdp || mesh.is_first_stage()));
  CHECK(images.receives.empty() != mesh.is_first_stage());
  // Only an image that straddles the shards has rows away from its home.
  Index away = 0;
  for (const ImageRoute& route : images.sends)
    away += route.peer != mesh.rank(Group::world) ? route.rows.count : 0;
  CHECK((away > 0 || load == 0));
}

TEST_CASE("ranks and steps without an image, a redone step and a frozen encoder equal one rank's") {
  const Layout layout{.data = 2, .expert = 2};
  check_step(odd_deck(), layout, with_images + Overrides{"mdp=false"}, {}, {{1}, {0}});
  check_step(odd_deck(), layout, with_images, {}, {{1}, {0}});
  check_step(odd_deck(), layout, with_images, {}, {{5}, {0}});
  check_step(odd_deck(), layout, with_images, {}, image_packs, {"parallel.expert_capacity=0.2"}, true);
  check_step(odd_deck(), layout, with_images + Overrides{"vision.freeze=true"}, {}, image_packs);
}

TEST_CASE("a whole run with images equals one rank's") {
  const Overrides overrides = with_images + Overrides{"vision.lr=3e-3"};
  const RanksSession ranks(odd_deck(), {.data = 2, .context = 2, .pipeline = 2}, overrides, {});
  if (!ranks) return;
  const auto reference = alone(odd_deck(), overrides, {});
  CHECK(ranks->run().back().loss == Approx(reference->run().back().loss).epsilon(1e-5));
  const Tensors weights = reference->weights();
  check_close(ranks.whole(ranks->weights(), weights), weights, 1e-4);
}

TEST_CASE("ranks that plan the images differently stop") {
  const RanksSession ranks(odd_deck(), {.data = 2}, with_images, {});
  if (!ranks) return;
  Batch batch = ranks->batch(image_packs);
  batch.images.digest += ranks->engine().rank().mesh().rank(Group::world);
  ranks->engine().submit(batch, 0);
  CHECK_THROWS_WITH(ranks->engine().collect(), Catch::Matchers::ContainsSubstring("the ranks disagree"));
}

TEST_CASE("in bf16, sharded master weights are those of one rank") {
  // Copies of one pack give each data rank the gradient of the whole, halved exactly.
  const Overrides overrides{"precision=bf16", "train.packs_per_step=2", "train.packs_per_pass=1",
                            "optimizer.clip=0"};
  const RanksSession ranks(odd_deck(), {.data = 2, .shard = GENERATE(false, true)}, overrides, documents);
  if (!ranks) return;
  const auto reference = alone(odd_deck(), overrides, documents);
  for (int step = 0; step < 3; ++step) {
    ranks->step({packs[0], packs[0]}, 1e-4);
    reference->step({packs[0]}, 1e-4);
  }
  const Tensors weights = reference->weights();
  check_same_bits(ranks.whole(ranks->weights(), weights), weights);
}

TEST_CASE("moments in bf16 round alike on every layout") {
  const Layout layout =
      GENERATE(Layout{.data = 3, .shard = true}, Layout{.data = 2, .pipeline = 2, .tensor = 2, .expert = 2});
  const Overrides overrides{"optimizer.moments=bf16", GENERATE("lora.rank=null", "lora.rank=3")};
  CAPTURE(layout.keys());
  const RanksSession ranks(odd_deck(), layout, overrides, documents);
  if (!ranks) return;
  const auto reference = alone(odd_deck(), overrides, documents);
  for (int step = 0; step < 2; ++step) {
    ranks->step(packs);
    reference->step(packs);
  }
  // Gradients differ in their last bits, which tips few roundings. Other noise would tip a third.
  const Tensors expected = reference->state("mean");
  for (const auto& [name, values] : ranks.whole(ranks->state("mean"), expected)) {
    INFO(name);
    const Index tipped = std::inner_product(values.begin(), values.end(), expected.at(name).begin(), Index{0},
                                            std::plus(), std::not_equal_to());
    CHECK(tipped <= 1 + std::ssize(values) / 50);
  }
}

TEST_CASE("memory falls with the ranks that share it") {
  const Overrides overrides{"packing.token_budget=4096", "train.packs_per_pass=1"};
  const RanksSession ranks(
      hybrid_deck(), {.context = 4},
      overrides + Overrides{"model.linear_num_key_heads=4", "model.linear_num_value_heads=4"}, documents);
  if (!ranks) return;
  const auto reference = alone(
      hybrid_deck(), overrides + Overrides{"model.linear_num_key_heads=4", "model.linear_num_value_heads=4"},
      documents);
  const auto share = [&](Owner owner) {
    return static_cast<double>(ranks->engine().rank().memory.bytes(owner)) /
           static_cast<double>(reference->engine().rank().memory.bytes(owner));
  };
  CHECK(share(Owner::moments) < 0.26);
  CHECK(share(Owner::activations) < 0.3);
}

}  // namespace
}  // namespace sheaf::test
