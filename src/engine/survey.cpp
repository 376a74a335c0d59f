#include "engine/survey.hpp"

#include <algorithm>

#include "backend/registry.hpp"

namespace sheaf {
namespace {

RunShape one_pack(const Deck& deck, DType type) {
  const Index patches = deck.model.vision ? deck.model.vision->token_patches() : 0;
  return {.type = type,
          .microbatch = {.packs = 1,
                         .pack_rows = deck.packing.token_budget,
                         .pack_slots = deck.packing.max_sequences,
                         .image_patches = patches,
                         .has_mtp = deck.model.has_mtp,
                         .ngram_heads = deck.model.ngram_heads()},
          .encoder = patches > 0 ? std::optional(EncoderShape{patches, patches, 1}) : std::nullopt};
}

/// Roughly the FLOPs in the time that a byte of a collective takes: an H100's, at 350 GB/s within a node of
/// eight, and between nodes at 45 GB/s for each of a node's ranks in the group.
double flops_per_sent_byte(const Mesh& mesh, Group group) {
  if (!is_gpu(mesh.device())) return 20;
  const std::vector<int> members = group_members(mesh.keys(), mesh.size(Group::world), 0, group);
  const auto in_node = std::ranges::count_if(members, [](int rank) { return rank < 8; });
  return 450e3 / (in_node == std::ssize(members) ? 350 : std::min(350.0, 45 * static_cast<double>(in_node)));
}

}  // namespace

Survey::Survey(const Deck& deck, DType type, const Device& device)
    : model_(deck.model),
      world_(single_world()),
      mesh_(*world_, device, {}, model_.layout_needs()),
      backend_(make_backend("portable", device)),
      state_(deck, one_pack(deck, type), *backend_, mesh_) {
  const std::vector<Index>& saved = state_.model.decoder.saved_bytes();
  cheapest_first_.resize(saved.size());
  std::iota(cheapest_first_.begin(), cheapest_first_.end(), 0);
  std::ranges::stable_sort(cheapest_first_, {}, [&](Index block) {
    return forward_flops(block) / static_cast<double>(saved[block]);
  });
}

double Survey::forward_flops(Index block) const {
  Flops flops{1, model_.document_length};
  model_.count(model_.layers[block / blocks_per_layer].at(block % blocks_per_layer), flops);
  return flops.total() / 3;
}

double Survey::time(const Tuning& tuning, const Mesh& mesh, const Sizes& sizes) const {
  double flops = tuning.flops(model_, 1, model_.document_length).total();
  Index left = sizes.recomputed * mesh.size(Group::pipeline);
  for (const Index block : cheapest_first_) {
    if (block / blocks_per_layer >= tuning.lowest_layer && left-- > 0) flops += forward_flops(block);
  }
  // Each microbatch reads a weight twice, and reads and writes its gradient. A sharded one is gathered for
  // each reading, and its gradient scattered.
  double bytes = 0;
  std::map<Group, double> gathered;
  for (const Parameter& parameter : parameters().all()) {
    // A frozen n-gram table is read only where a token leads.
    if (const std::string& name = parameter.tensors.front().name;
        name.ends_with(ngram_table_name) && !tuning.trains(name))
      continue;
    const Index read = 2 * size_of(state_.shape.type);
    const Index grad = tuning.trains(parameter.tensors.front().name) ? size_of(DType::f32) : 0;
    const Index ranks = parameter.is_routed() ? mesh.size(Group::expert) : 1;
    const double elements = static_cast<double>(parameter.rows * parameter.cols) / static_cast<double>(ranks);
    bytes += static_cast<double>(read + 2 * grad) * elements;
    if (sizes.shards_weights && is_in_layers(parameter, std::ssize(model_.layers)))
      gathered[parameter.holders] += static_cast<double>(read + grad) * elements;
  }
  double messages = 0;
  for (const auto& [holders, whole] : gathered)
    messages +=
        flops_per_sent_byte(mesh, holders) * whole * (1 - 1 / static_cast<double>(mesh.size(holders)));
  // Roughly the FLOPs in the time of a byte, halved since GEMMs hide a part of their loads.
  const double flops_per_byte = is_gpu(mesh.device()) ? 100 : 5;
  const auto rows = static_cast<double>(
      ceil_div(sizes.packs * state_.shape.microbatch.pack_rows, mesh.size(Group::context)));
  const double compute = flops + flops_per_byte * bytes / rows;
  // Messages beside compute still take multiprocessors, and the queue from the experts' rows: half is hidden.
  const double hidden =
      is_gpu(mesh.device()) && mesh.keys().overlap ? std::min(compute, messages / rows) / 2 : 0;
  return compute + messages / rows - hidden;
}

}  // namespace sheaf
