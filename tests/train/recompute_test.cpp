#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "backend/registry.hpp"
#include "engine/weights.hpp"
#include "session.hpp"
#include "support/rig.hpp"

namespace sheaf::test {
namespace {

/// Six layers on one rank, whose sizes the test chooses.
struct Sized {
  explicit Sized(const Overrides& keys)
      : deck(load_deck(folder.write("deck.yaml", hybrid_deck()),
                       Overrides{"model.num_hidden_layers=6", "model.layer_types=null",
                                 "model.full_attention_interval=2", "data.synthetic={mean: 60}",
                                 "train.packs_per_step=4"} +
                           keys)) {}

  Index bytes(Sizes sizes) const {
    return RankState(deck, sizer.shape(mesh, sizes), *backend, mesh).memory.total();
  }

  std::optional<Sizes> choice(Index room) const {
    Sizes last;
    const bool fits = sizer.choose(mesh, [&](Sizes sizes) { return bytes(last = sizes) <= room; });
    return fits ? std::optional(last) : std::nullopt;
  }

  Tensors gradients(Sizes sizes) const {
    Engine engine(deck, std::make_unique<RankState>(deck, sizer.shape(mesh, sizes), *backend, mesh),
                  [](std::string_view) {});
    const auto corpus = synthetic_corpus(deck);
    std::vector<Pack> packs(4);
    for (Index i = 0; i < 4; ++i) packs[i].segments.push_back({i, 0, corpus->length(i)});
    engine.submit(make_batch(*corpus, engine.batch_layout(), packs), 0);
    engine.collect();
    Tensors all;
    for (const Parameter& parameter : engine.rank().model.parameters.all()) {
      if (!parameter.grad) continue;
      for (const NamedTensor& tensor : parameter.tensors)
        all[tensor.name] = read_tensor(device(), {parameter.grad}, tensor);
    }
    return all;
  }

  TempDir folder;
  Deck deck;
  std::unique_ptr<World> world = single_world();
  Mesh mesh{*world, device(), {}, deck.model.layout_needs()};
  std::unique_ptr<Backend> backend = make_backend("auto", device());
  Sizer sizer{deck, DeckUse::train, *backend, 0};
};

TEST_CASE("a step of one pass keeps activations where the gradients will be, and no bit changes") {
  const Overrides keys =
      GENERATE(Overrides{}, Overrides{"optimizer.name=muon"},
               Overrides{"train.freeze=['*embed_tokens*', 'model.layers.0.*']"},
               Overrides{"model.num_experts=64", "packing.token_budget=128", "data.synthetic.max=128"},
               Overrides{"model.moe_intermediate_size=63"},
               Overrides{"lora.rank=8", "lora.targets=[all-linear,gate_up_proj,down_proj]"},
               Overrides{"model.model_type=qwen4_moe_text", "model.output_gate_type=sigmoid",
                         "model.hc_lowrank=16", "model.indexer_budget=32", "model.ple_layer_ids=[3]",
                         "model.eos_token_id=1", "model.ngram_vocab_size_base=500"});
  CAPTURE(keys);
  const Sized run(keys);
  CHECK(run.bytes({.packs = 4}) < Sized(keys + Overrides{"train.packs_per_step=8"}).bytes({.packs = 4}));
  check_same_bits(run.gradients({.packs = 4}), run.gradients({.packs = 4, .recomputed = 12}));
}

TEST_CASE("no activations lie in a gradient that the head writes") {
  const Overrides keys{GENERATE("model.tie_word_embeddings=true", "train.mtp_weight=0.3")};
  CHECK(Sized(keys).bytes({.packs = 4}) ==
        Sized(keys + Overrides{"train.packs_per_step=8"}).bytes({.packs = 4}));
}

TEST_CASE("recomputing any number of blocks changes no bit") {
  const Sized run(
      GENERATE(Overrides{}, Overrides{"lora.rank=4", "lora.targets=[all-linear,gate_up_proj,down_proj]"},
               Overrides{"train.mtp_weight=0.3", "train.freeze=['*embed_tokens*', 'model.layers.[01].*']"}));
  const Tensors expected = run.gradients({.packs = 2});
  for (const Index blocks : {1, 2, 4, 7, 10, 12}) {
    CAPTURE(blocks);
    check_same_bits(run.gradients({.packs = 2, .recomputed = blocks}), expected);
  }
}

TEST_CASE("by default a run recomputes no more than it must") {
  const Sized run({"train.packs_per_pass=2"});
  const Index most = run.bytes({.packs = 2});
  const Index least = run.bytes({.packs = 2, .recomputed = 12});
  CHECK(run.choice(most).value().recomputed == 0);
  CHECK(!run.choice(least - 1));
  CHECK(!Sized({"train.packs_per_pass=2", "train.recompute=false"}).choice(most - 1));
  CHECK(Sized({"train.recompute=true"}).choice(10 * most).value().recomputed == 12);
  for (const Index room : {least, (2 * least + most) / 3, (least + 2 * most) / 3, most - 1}) {
    Sizes sizes = run.choice(room).value();
    CHECK(run.bytes(sizes) <= room);
    --sizes.recomputed;
    CHECK(run.bytes(sizes) > room);
  }
}

TEST_CASE("recomputation buys a larger pass where the weights are dear, and not where they are cheap") {
  const auto just_short = [](const Overrides& keys) {
    const Sized run(keys);
    return run.choice(run.bytes({.packs = 4}) - 1).value();
  };
  const Sizes sparse = just_short({"model.num_experts=256", "packing.token_budget=64"});
  CHECK((sparse.packs == 4 && sparse.recomputed > 0));
  const Sizes dense = just_short({"packing.token_budget=512", "model.num_experts=2"});
  CHECK((is_gpu(device()) || (dense.packs == 2 && dense.recomputed == 0)));
}

}  // namespace
}  // namespace sheaf::test
