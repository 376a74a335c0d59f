#include "survey/traffic.hpp"

#include "data/forwarding_corpus.hpp"
#include "kernels/cross_entropy.hpp"
#include "parallel/expert_exchange.hpp"
#include "train/batch.hpp"
#include "train/pass_size.hpp"

namespace sheaf {
namespace {

struct WithoutPixels final : ForwardingCorpus {
  using ForwardingCorpus::ForwardingCorpus;
  void read_image(Index, Index, std::span<std::uint8_t>) const override {}
};

/// Follows the messages of a step. tests/parallel/traffic_test.cpp holds it to those that real steps send.
class Tally {
 public:
  explicit Tally(const Plan& plan) : plan_(plan), mesh_(plan.mesh), model_(plan.deck.model) {}

  const Traffic& traffic() const { return traffic_; }

  void pass(Index rows_in_use) {
    rows_ = plan_.shape.own_rows(rows_to_run(plan_, rows_in_use));
    const Share layers =
        layers_of_stage(mesh_.keys(), std::ssize(model_.layers), mesh_.rank(Group::pipeline));
    for (Index index = layers.first; index < layers.end(); ++index) {
      const bool in_place = !plan_.deck.train.recompute || index + 1 == std::ssize(model_.layers);
      layer(model_.layers[index], in_place ? 1 : 2);
    }
    // Each end of the stage has the embedding, the head or a neighbour.
    mesh_.is_first_stage() ? stream(2) : add(Traffic::pipeline, stream_bytes());
    mesh_.is_last_stage() ? head() : add(Traffic::pipeline, stream_bytes());
    if (mesh_.is_last_stage() && model_.has_mtp) {
      stream(2);
      layer(model_.mtp_layer(), 1);
      head();
    }
  }

  void images(const std::vector<ImageRoute>& routes) {
    for (const auto& [peer, rows] : routes) {
      if (peer != mesh_.rank(Group::world)) add(Traffic::images, bytes(rows.count, model_.hidden));
    }
  }

  void update() {
    for (const Bucket& bucket : plan_.decoder.buckets().all()) {
      if (bucket.tower == Tower::frozen) continue;
      const Index values = peers(bucket.holders) * bucket.weights.own.count;
      add(Traffic::gradients, values * size_of(DType::f32));
      add(Traffic::weights, values * size_of(bucket.weights.value.type));
    }
    all_reduce(Traffic::totals, Group::data, 2 * size_of(Element::f64));
    all_reduce(Traffic::totals, Group::world, sizeof(StepSums));
    for (const Group group : {Group::replicas, Group::pipeline})
      all_reduce(Traffic::totals, group, plan_.decoder.loads().count * size_of(Element::i32));
  }

 private:
  void add(Traffic::Kind kind, Index count) { traffic_.bytes.at(kind) += count; }
  Index peers(Group group) const { return mesh_.size(group) - 1; }

  void all_reduce(Traffic::Kind kind, Group group, Index count) {
    add(kind, 2 * peers(group) * count / mesh_.size(group));
  }

  /// Rows travel with their padding.
  Index bytes(Index rows, Index cols) const {
    return rows * Arena().matrix(plan_.type, 0, cols).stride * size_of(plan_.type);
  }
  Index stream_bytes() const { return bytes(rows_ / plan_.shape.tensor, model_.hidden); }

  /// The tensor ranks gather the residual stream's rows, or scatter their sums, so many times.
  void stream(Index times) { add(Traffic::tensor, times * peers(Group::tensor) * stream_bytes()); }

  void head() {
    stream(2);
    add(Traffic::tensor, peers(Group::tensor) * rows_ * Index{sizeof(SoftmaxPart)});
  }

  /// Its forward pass so many times, and its backward pass once.
  void layer(const LayerKind& kind, Index forwards) {
    stream(4 * (forwards + 1));
    kind.mixer == MixerKind::attention ? attention(forwards) : delta(forwards);
    if (kind.routed) experts(forwards);
  }

  void attention(Index forwards) {
    const Index width =
        mesh_.share(model_.attention.kv_heads, Group::tensor).count * model_.attention.head_size;
    add(Traffic::context, (forwards + 1) * peers(Group::context) * bytes(rows_, 2 * width));
  }

  void delta(Index forwards) {
    const auto mixer_of = [&](Index rank) {
      return delta_shape(model_, delta_heads(model_, mesh_, rank).count);
    };
    const DeltaShape own = mixer_of(mesh_.rank(Group::context));
    for (Index peer = 0; peer < plan_.shape.context; ++peer) {
      if (peer == mesh_.rank(Group::context)) continue;
      const DeltaShape theirs = mixer_of(peer);
      add(Traffic::context,
          forwards * (bytes(rows_, theirs.projected_width()) + bytes(rows_, own.value_width())));
      add(Traffic::context, bytes(rows_, theirs.value_width()) + bytes(rows_, own.projected_width()));
    }
  }

  void experts(Index forwards) {
    const MoeConfig& moe = model_.moe;
    if (moe.balance != BalanceLoss::global_aux_loss) {
      const Index groups = moe.balance == BalanceLoss::aux_loss ? plan_.shape.packs : plan_.shape.slots();
      all_reduce(Traffic::context, Group::context, groups * moe.experts * size_of(Element::i32));
    }
    const Index places = peers(Group::expert) * ExpertTraffic(mesh_, moe, plan_.shape.own_rows()).capacity;
    // A row goes there and back. Its expert and its share go along, and the share's gradient returns.
    add(Traffic::expert, (forwards + 1) * 2 * bytes(places, model_.hidden) + (2 * forwards + 1) * 4 * places);
  }

  const Plan& plan_;
  const Mesh& mesh_;
  const ModelConfig& model_;
  Index rows_ = 0;  ///< of this context rank in the current pass
  Traffic traffic_;
};

}  // namespace

Traffic traffic_of(const Plan& plan, Index packs) {
  Tally tally(plan);
  for (Index done = 0; done < packs; done += plan.shape.packs * plan.mesh.size(Group::data))
    tally.pass(plan.shape.rows());
  tally.update();
  return tally.traffic();
}

Traffic traffic_of(const Plan& plan, const Corpus& corpus, std::span<const Pack> packs) {
  const bool is_fixed = plan.deck.packing.is_static && !plan.decoder.encoder();
  if (is_fixed || plan.mesh.size(Group::world) == 1) return traffic_of(plan, std::ssize(packs));
  const Batch batch = make_batch(WithoutPixels(corpus), plan, packs);
  Tally tally(plan);
  for (const PassData& pass : batch.passes) tally.pass(pass.counts.rows);
  tally.images(batch.images.sends);
  if (!plan.deck.vision.freeze) tally.images(batch.images.receives);
  tally.update();
  return tally.traffic();
}

}  // namespace sheaf
