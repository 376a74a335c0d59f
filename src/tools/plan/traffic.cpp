#include "tools/plan/traffic.hpp"

#include "backend/registry.hpp"
#include "data/forwarding_corpus.hpp"
#include "engine/step.hpp"

namespace sheaf {
namespace {

struct WithoutPixels final : ForwardingCorpus {
  using ForwardingCorpus::ForwardingCorpus;
  void read_image(Index, Index, std::span<std::uint8_t>) const override {}
};

Traffic sent_by(const Mesh& mesh) {
  Traffic traffic;
  const auto add = [&](Group group, Traffic::Kind reduced, Traffic::Kind gathered, Traffic::Kind exchanged,
                       Traffic::Kind summed) {
    const AbsentGroup::Sent& sent = dynamic_cast<const AbsentGroup&>(mesh[group]).sent;
    traffic.bytes.at(reduced) += sent.reduce_scatter;
    traffic.bytes.at(gathered) += sent.all_gather;
    traffic.bytes.at(exchanged) += sent.exchange;
    traffic.bytes.at(summed) += sent.all_reduce;
    traffic.seconds += sent.seconds;
  };
  using enum Traffic::Kind;
  add(Group::context, context, context, context, context);
  add(Group::tensor, tensor, tensor, tensor, tensor);
  add(Group::expert, expert, expert, expert, expert);
  add(Group::pipeline, pipeline, pipeline, pipeline, totals);
  for (const Group group : {Group::data, Group::replicas, Group::expert_replicas, Group::expert_stage,
                            Group::stage, Group::world})
    add(group, gradients, weights, images, totals);
  if (mesh.is_first_stage() || mesh.is_last_stage())
    add(Group::embedding, gradients, weights, images, totals);
  return traffic;
}

/// Neither the backend nor fp8 changes a message, so `portable` serves for all.
Traffic dry_run(const Deck& deck, const RankState& like, const std::vector<RowsInUse>& rows_in_use,
                const ImageBatch& images, const Links& links = {}) {
  const Device device(like.mesh().device().info());
  const std::unique_ptr<Backend> backend = make_backend("portable", device);
  AbsentWorld world(like.mesh().rank(Group::world), like.mesh().size(Group::world), "none", links);
  const Mesh mesh(world, device, deck.parallel, deck.model.layout_needs());
  const RankState rank(deck, like.shape, *backend, mesh);
  StagedStep staged(rank);
  staged.fill({.images = images}, {}, true);
  staged.rows_in_use = rows_in_use;
  Step(rank, staged, nullptr).enqueue();
  return sent_by(mesh);
}

}  // namespace

Traffic traffic_of(const Deck& deck, const RankState& rank, Index packs, const Links& links) {
  if (rank.mesh().size(Group::world) == 1) return {};
  // Each full microbatch adds the same bytes, so two short steps give those of any length.
  const MicrobatchShape& shape = rank.shape.microbatch;
  const Index further = ceil_div(packs, shape.packs * rank.mesh().size(Group::data)) - 1;
  const RowsInUse full{shape.rows(), shape.own_rows(), shape.own_rows()};
  Traffic traffic = dry_run(deck, rank, {full}, {}, links);
  if (further == 0) return traffic;
  const Traffic two = dry_run(deck, rank, {full, full}, {}, links);
  traffic.seconds += static_cast<double>(further) * (two.seconds - traffic.seconds);
  for (std::size_t kind = 0; kind < two.bytes.size(); ++kind)
    traffic.bytes.at(kind) += further * (two.bytes.at(kind) - traffic.bytes.at(kind));
  return traffic;
}

Traffic traffic_of(const Deck& deck, const RankState& rank, const Corpus& corpus,
                   std::span<const Pack> packs) {
  // A head that tensor ranks share sends a part of the softmax for each row that it takes.
  const bool is_fixed = deck.packing.is_static && !rank.shape.encoder && rank.shape.microbatch.tensor == 1;
  if (is_fixed || rank.mesh().size(Group::world) == 1) return traffic_of(deck, rank, std::ssize(packs));
  const Batch batch = make_batch(WithoutPixels(corpus), {deck, rank.mesh(), rank.shape.microbatch}, packs);
  std::vector<RowsInUse> rows_in_use;
  for (const HostMicrobatch& mb : batch.microbatches) rows_in_use.push_back(mb.in_use);
  return dry_run(deck, rank, rows_in_use, {.sends = batch.images.sends, .receives = batch.images.receives});
}

}  // namespace sheaf
