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
                         .has_mtp = deck.model.has_mtp},
          .encoder = patches > 0 ? std::optional(EncoderShape{patches, patches, 1}) : std::nullopt};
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
  Flops flops{1, length()};
  std::visit([&](const auto& spec) { spec.count(flops, model_.hidden); },
             model_.layers[block / blocks_per_layer].at(block % blocks_per_layer));
  return flops.total() / 3;
}

double Survey::time(const Tuning& tuning, const Mesh& mesh, Index packs, Index recomputed) const {
  double flops = tuning.flops(model_, 1, length()).total();
  Index left = recomputed * mesh.size(Group::pipeline);
  for (const Index block : cheapest_first_) {
    if (block / blocks_per_layer >= tuning.lowest_layer && left-- > 0) flops += forward_flops(block);
  }
  // Each microbatch reads a weight twice, and reads and writes its gradient.
  double bytes = 0;
  for (const Parameter& parameter : parameters().all()) {
    const Index each =
        2 * size_of(state_.shape.type) + (tuning.trains(parameter.tensors.front().name) ? 8 : 0);
    const Index ranks = parameter.is_routed() ? mesh.size(Group::expert) : 1;
    bytes += static_cast<double>(each * parameter.rows * parameter.cols) / static_cast<double>(ranks);
  }
  // Roughly the FLOPs in the time of a byte, halved since GEMMs hide a part of their loads.
  const double flops_per_byte = is_gpu(mesh.device()) ? 100 : 5;
  const Index rows = ceil_div(packs * state_.shape.microbatch.pack_rows, mesh.size(Group::context));
  return flops + flops_per_byte * bytes / static_cast<double>(rows);
}

}  // namespace sheaf
