#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "backend/registry.hpp"
#include "session.hpp"
#include "support/rig.hpp"

namespace sheaf::test {
namespace {

using Catch::Matchers::ContainsSubstring;

/// Records nothing and replays nothing, so that the bookkeeping is tested without a GPU.
class PretendsToCapture final : public Backend {
 public:
  PretendsToCapture() : Backend(test::device()), inner_(make_backend("portable", device())) {}

  std::string name() const override { return "pretender"; }
  Hardware hardware() const override { return inner_->hardware(); }
  void multiply(const Gemm& product) override { inner_->multiply(product); }
  Offer<Attention> attention(const AttentionShape& /*shape*/) override {
    return {nullptr, "it is only pretending"};
  }
  Offer<DeltaMixer> delta_mixer(const DeltaShape& shape) override { return inner_->delta_mixer(shape); }
  Offer<Experts> experts(const ExpertsShape& shape) override { return inner_->experts(shape); }
  Offer<Head> head(const HeadShape& shape) override { return inner_->head(shape); }
  std::unique_ptr<Marker> marker() override { return inner_->marker(); }
  bool can_capture() const override { return true; }
  std::unique_ptr<Graph> capture(const std::function<void()>& /*enqueue*/) override {
    return std::make_unique<Nothing>();
  }

 private:
  struct Nothing final : Graph {
    void replay() override {}
  };

  std::unique_ptr<Backend> inner_;
};

TEST_CASE("the log gives the graphable layers and the graphs captured") {
  const auto [graphs, packs, line] = GENERATE(table<std::string, std::string, std::string>({
      {"auto", "1", "graphs: step; 2 graphable layers, 3 graphs captured"},
      {"step", "2", "graphs: step; 2 graphable layers, 4 graphs captured"},
      {"attn", "1", "graphs: attn; 2 graphable layers, 4 graphs captured"},
      {"[attn,moe_router,moe_preprocess]", "2", "2 graphable layers, 14 graphs captured"},
      {"[moe_preprocess,mlp]", "1",
       "no layer for scope mlp\ngraphs: moe_preprocess; 2 graphable layers, 2 graphs captured"},
  }));
  const TempDir folder;
  const Deck deck = load_deck(
      folder.write("deck.yaml", hybrid_deck()),
      {"graphs=" + graphs, "train.packs_per_step=" + packs, "train.packs_per_pass=1", "data.train=unused"});
  PretendsToCapture backend;
  std::string lines;
  const Log log = [&](std::string_view text) { lines.append(text).append("\n"); };
  const std::unique_ptr<World> world = single_world();
  const Mesh mesh(*world, backend.device(), deck.parallel, deck.model.layout_needs());
  const Engine engine(deck, plan_rank(deck, DeckUse::train, backend, mesh), log);
  CHECK_THAT(lines, ContainsSubstring(line));
  describe_run(deck, engine.rank(), log);
  CHECK_THAT(lines,
             ContainsSubstring("attention: portable, since pretender declined: it is only pretending"));
}

TEST_CASE("the MTP layer has graphs of its own between the heads, which serve any number of targets") {
  const TempDir folder;
  const Deck deck =
      load_deck(folder.write("deck.yaml", hybrid_deck()), {"train.mtp_weight=0.5", "data.train=unused"});
  PretendsToCapture backend;
  const std::unique_ptr<World> world = single_world();
  const Mesh mesh(*world, backend.device(), deck.parallel, deck.model.layout_needs());
  Engine engine(deck, plan_rank(deck, DeckUse::train, backend, mesh), [](std::string_view) {});
  const Pack pack{.segments = {{0, 0, 200}}};
  engine.submit(make_batch(*synthetic_corpus({200, 0, 1, 200}, 256, 0), engine.batch_layout(), {&pack, 1}),
                0);
  engine.collect();
  CHECK(engine.graphs().replays() == 5);
}

TEST_CASE("a region that should have been captured and was not is an error") {
  PretendsToCapture backend;
  Graphs graphs(backend, {Scope::attn});
  const Region first{Scope::attn, Region::Phase::forward, 0};
  const Region second{Scope::attn, Region::Phase::forward, 1};
  graphs.capture([&] { graphs.run(first, [] {}); }, [](std::string_view) {});
  CHECK_NOTHROW(graphs.run(first, [] {}));
  CHECK_THROWS_WITH(graphs.run(second, [] {}), ContainsSubstring("layer 1 was not captured"));
}

TEST_CASE("a backend without capture gets one line, and trains") {
  if (make_backend("portable", device())->can_capture()) SKIP("every backend of this build captures graphs");
  Session session(fixture_deck("qwen3_moe"), {"backend=portable", "graphs=[attn,moe_router]"});
  CHECK_THAT(session.log(),
             ContainsSubstring("graphs: none, since the portable backend cannot capture them"));
  CHECK(session.run().size() == 3);
}

TEST_CASE("with trained weights and packs that differ, every scope gives eager's bits") {
  if (!make_backend("auto", device())->can_capture()) SKIP("no backend of this build captures graphs");
  const bool routed = GENERATE(true, false);
  const std::string variant =
      GENERATE("train.recompute=false", "train.recompute=true", "optimizer.name=muon");
  constexpr Index steps = 80;
  const std::vector<Document> documents = learnable_documents(4 * steps, 120, 2);
  struct Trace {
    std::vector<std::vector<float>> token_losses;
    std::vector<double> totals;
    Tensors weights;
    Index replays = 0;
  };
  const auto train = [&](const std::string& graphs) {
    Session session(hybrid_deck(routed),
                    {"graphs=" + graphs, variant, "train.packs_per_step=2", "train.packs_per_pass=1"},
                    documents);
    for (const Operations::Choice& choice : session.engine().rank().model.operations.choices())
      CHECK(choice.declined.empty());
    session.poison();
    Trace trace;
    for (Index step = 0; step < steps; ++step) {
      // One or two packs, of one or two documents.
      std::vector<std::vector<Index>> packs{{4 * step}, {4 * step + 1, 4 * step + 2}};
      if (step % 2 == 0) packs[0].push_back(4 * step + 3);
      if (step % 3 == 0) packs.pop_back();
      const StepResult result = session.step(packs, 3e-3);
      trace.token_losses.push_back(session.engine().token_losses());
      trace.totals.insert(trace.totals.end(), {result.router_loss, result.gradient_norm,
                                               result.loss_sum / static_cast<double>(result.targets)});
    }
    trace.weights = session.weights();
    trace.replays = session.engine().graphs().replays();
    return trace;
  };
  const Trace eager = train("none");
  REQUIRE(eager.totals.back() < 1);  // from ln 256 = 5.5, so a stale token or target would show

  const std::vector<std::string> scopes =
      routed ? std::vector<std::string>{"step",
                                        "attn",
                                        "moe_router",
                                        "moe_preprocess",
                                        "[attn,moe_router]",
                                        "[attn,moe_router,moe_preprocess,mlp]"}
             : std::vector<std::string>{"step", "mlp", "[attn,mlp]"};
  for (const std::string& graphs : scopes) {
    CAPTURE(routed, variant, graphs);
    const Trace graphed = train(graphs);
    CHECK(graphed.replays >= steps);
    CHECK(std::ranges::equal(graphed.token_losses, eager.token_losses, same_bits));
    CHECK(graphed.totals == eager.totals);
    check_same_bits(graphed.weights, eager.weights);
  }
}

}  // namespace
}  // namespace sheaf::test
