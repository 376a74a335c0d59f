// What `sheaf plan` foretells of a rank is what that rank sends and takes.

#include "tools/plan/traffic.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "ranks_session.hpp"
#include "support/rig.hpp"
#include "tools/plan/first_packs.hpp"
#include "tools/plan/rank_plan.hpp"

namespace sheaf::test {
namespace {

/// Counts what leaves this rank. In a ring, each rank sends every part but one.
class CountedGroup final : public Communicator {
 public:
  CountedGroup(std::unique_ptr<Communicator> ranks, Group group, Traffic& sent)
      : ranks_(std::move(ranks)), group_(group), sent_(sent) {}

  int rank() const override { return ranks_->rank(); }
  int size() const override { return ranks_->size(); }

  void all_reduce(void* data, Index count, Element element) override {
    add(Traffic::totals, 2 * count * size_of(element) * (size() - 1) / size());
    ranks_->all_reduce(data, count, element);
  }

  void all_gather(const void* own, void* all, Index bytes) override {
    add(Traffic::weights, bytes * (size() - 1));
    ranks_->all_gather(own, all, bytes);
  }

  void reduce_scatter(void* all, void* own, Index count, Element element) override {
    add(Traffic::gradients, count * size_of(element) * (size() - 1));
    ranks_->reduce_scatter(all, own, count, element);
  }

  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) override {
    for (const Transfer& send : sends) add(Traffic::images, send.peer == rank() ? 0 : send.bytes);
    ranks_->exchange(sends, receives);
  }

 private:
  /// The groups that pass activations name the kind, and for the others the call does.
  void add(Traffic::Kind kind, Index bytes) {
    if (group_ == Group::context) kind = Traffic::context;
    if (group_ == Group::tensor) kind = Traffic::tensor;
    if (group_ == Group::expert) kind = Traffic::expert;
    if (group_ == Group::pipeline && kind != Traffic::totals) kind = Traffic::pipeline;
    sent_.bytes.at(kind) += bytes;
  }

  std::unique_ptr<Communicator> ranks_;
  Group group_;
  Traffic& sent_;
};

class CountedWorld final : public World {
 public:
  explicit CountedWorld(World& ranks) : ranks_(ranks) {}

  int rank() const override { return ranks_.rank(); }
  int size() const override { return ranks_.size(); }
  std::string name() const override { return ranks_.name(); }
  bool can_capture() const override { return false; }  // a replay would pass the counters by
  int ranks_on_device() const override { return ranks_.ranks_on_device(); }
  std::vector<std::string> gather_text(const std::string& own) override { return ranks_.gather_text(own); }

  /// A `Mesh` makes its groups in the order of `Group`.
  std::unique_ptr<Communicator> group(const Device& device, const std::vector<int>& ranks) override {
    return std::make_unique<CountedGroup>(ranks_.group(device, ranks), static_cast<Group>(made_++), sent);
  }

  Traffic sent;

 private:
  World& ranks_;
  int made_ = 0;
};

/// Returns what this rank sent.
Traffic check_first_step(const Layout& layout, const Overrides& overrides,
                         const std::vector<Document>& documents) {
  CAPTURE(layout.data, layout.keys(), overrides);
  const std::unique_ptr<World> ranks = sub_world(layout.ranks());
  if (!ranks) return {};
  CountedWorld counted(*ranks);
  // Roomy enough that no step is redone.
  Session session(odd_deck(), layout.keys() + Overrides{"parallel.expert_capacity=2.5"} + overrides,
                  documents, &counted);
  const Deck& deck = session.engine().deck();
  const RankState& real = session.engine().rank();
  std::vector<Pack> packs = first_packs(deck, session.corpus());
  packs.resize(std::min(std::ssize(packs), deck.train.packs_per_step));
  session.engine().submit(make_batch(session.corpus(), session.engine().batch_layout(), packs), 0);
  REQUIRE_FALSE(session.engine().collect().redone);

  const PlannedJob job{deck, real.backend(), layout.ranks(), session.corpus().largest_image()};
  const StagePlans stages = fit_stages(job);
  const RankState& stage = stages.at(real.mesh().rank(Group::pipeline))->state();
  CHECK(stage.shape.microbatch.packs == real.shape.microbatch.packs);
  CHECK(stage.memory.total() >= real.memory.total());

  RankPlan own(job, ranks->rank());
  const Sizer sizer(deck, DeckUse::train, real.backend(), job.largest_image);
  const RankState& planned = own.make(sizer, {.packs = stage.shape.microbatch.packs,
                                              .recomputed = std::ssize(real.shape.recomputed),
                                              .shards_weights = layout.shard});
  CHECK(planned.memory.total() == real.memory.total());
  CHECK(traffic_of(deck, planned, session.corpus(), packs).bytes == counted.sent.bytes);
  CHECK(counted.sent.total() > 0);
  return counted.sent;
}

const std::vector<Document> documents =
    documents_of({70, 1, 3, 66, 2, 131, 13, 21, 5, 9, 2, 100, 150, 17, 140});

TEST_CASE("the planned bytes are those that each rank sends") {
  const auto [layout, overrides] = GENERATE(table<Layout, Overrides>(
      {{{.data = 3}, {}},
       {{.context = 4}, {}},
       {{.context = 8}, {"model.router_balance_loss=seq_aux_loss"}},
       {{.pipeline = 3}, {"model.tie_word_embeddings=true"}},
       {{.data = 2, .pipeline = 2, .virtual_stages = 2}, {}},
       {{.data = 2, .context = 2, .expert = 2, .shard = true}, {"train.packs_per_pass=1"}},
       {{.tensor = 2}, {}},
       {{.data = 4, .expert = 4}, {"precision=bf16"}},
       {{.data = 2, .context = 2, .tensor = 2, .expert = 2}, {"train.recompute=true", "precision=bf16"}},
       {{.context = 2, .pipeline = 2, .tensor = 2, .expert = 2},
        {"train.recompute=true", "train.mtp_weight=0.5", "model.router_balance_loss=global_aux_loss"}},
       {{.data = 2, .context = 2, .pipeline = 2, .expert = 4},
        {"packing.static=false", "train.packs_per_pass=2", "train.packs_per_step=9"}}}));
  check_first_step(layout, overrides, documents);
}

TEST_CASE("the planned bytes are those that each rank sends, with images") {
  const auto [layout, option] =
      GENERATE(table<Layout, std::string>({{{.data = 2, .pipeline = 2}, "mdp=true"},
                                           {{.context = 2, .tensor = 2}, "vision.freeze=true"},
                                           {{.data = 2, .context = 3}, "mdp=false"}}));
  const Traffic sent =
      check_first_step(layout, encoder_keys(true) + synthetic_images(120) + Overrides{option}, {});
  if (world().rank() == 0) CHECK(sent.bytes[Traffic::images] > 0);
}

}  // namespace
}  // namespace sheaf::test
