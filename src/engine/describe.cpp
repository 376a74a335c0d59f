#include <fmt/ranges.h>

#include <algorithm>

#include "config/choices.hpp"
#include "engine/sizing.hpp"

namespace sheaf {

void describe_run(const Deck& deck, const RankState& rank, const Log& log) {
  const ModelSpec& model = deck.model;
  const Mesh& mesh = rank.mesh();
  const Backend& backend = rank.backend();
  const MicrobatchShape& shape = rank.shape.microbatch;
  const Index data_ranks = mesh.size(Group::data);
  if (mesh.size(Group::world) > 1) {
    log(fmt::format(
        "ranks: {} over {}, as data {} × context {} × pipeline {} × tensor {}, with the experts over {}",
        mesh.size(Group::world), mesh.world().name(), data_ranks, shape.context, mesh.size(Group::pipeline),
        shape.tensor, mesh.size(Group::expert)));
  }
  if (mesh.keys().stages() > 1) {
    std::vector<Index> counts(mesh.keys().stages());
    for (Index stage = 0; Index & count : counts) count = mesh.layers_of(stage++).count;
    log(fmt::format("layers of each stage: {}", fmt::join(counts, ", ")));
  }
  log(fmt::format("backend: {} in {} on {}", backend.name(), rank.shape.precision(),
                  backend.hardware().name));
  log(fmt::format("model: {}, {} layers, {:.2f}M parameters{}", model.model_type, model.layers.size(),
                  static_cast<double>(rank.model.parameters.count()) * 1e-6,
                  mesh.is_last_stage() ? "" : " in the first stage"));
  if (shape.fetches_ngrams) log("model: its frozen n-gram tables stay in their files");
  const Tuning& tuning = rank.shape.tuning;
  if (rank.shape.trains && !tuning.frozen.empty()) {
    log(fmt::format(
        "training: {:.2f}M of these parameters{}{}",
        static_cast<double>(rank.model.parameters.count(true)) * 1e-6,
        tuning.rank > 0
            ? fmt::format(", in adapters of rank {} on {} linear layers", tuning.rank, tuning.adapted.size())
            : "",
        tuning.lowest_layer > 0 ? fmt::format("; the backward pass stops at layer {}", tuning.lowest_layer)
                                : ""));
  }
  for (const Operations::Choice& choice : rank.model.operations.choices()) {
    log(fmt::format("  {}: {}{}", choice.operation, choice.runs,
                    choice.declined.empty()
                        ? ""
                        : fmt::format(", since {} declined: {}", backend.name(), choice.declined)));
  }
  if (const std::optional<EncoderShape>& encoder = rank.shape.encoder) {
    const char* spread = !deck.mdp                                  ? "encoded where their rows are"
                         : deck.vision.balance == ImageBalance::all ? "spread over all ranks"
                                                                    : "spread within each replica";
    log(fmt::format("vision: {} layers{}, in chunks of up to {} patches; images are {}", model.vision->depth,
                    tuning.trains_encoder ? "" : ", frozen", encoder->chunk_patches, spread));
  }
  if (const auto* moe = model.find<MoeSpec>(); moe != nullptr && rank.shape.trains) {
    log(fmt::format("router: {} with coefficient {} (from {}), z-loss coefficient {}",
                    name_among(balance_loss_names, moe->balance), moe->balance_coefficient,
                    moe->coefficient_origin, moe->z_coefficient));
    if (moe->sigmoid && tuning.rank == 0)
      log(fmt::format("router: a step moves its bias by {}", moe->bias_rate));
    const auto is_router = [](const std::string& name) { return name.ends_with(router_name); };
    if (moe->balance_of(false) != moe->balance_coefficient && std::ranges::any_of(tuning.frozen, is_router))
      log("router: frozen ones get no balance loss, unless the deck gives model.router_aux_loss_coef");
  }
  log(fmt::format("packs: {} rows each, {} in a pass, {} in a step", shape.pack_rows, shape.packs,
                  deck.train.packs_per_step));
  if (const Index empty = rank.shape.microbatches * shape.packs * data_ranks - deck.train.packs_per_step;
      empty > 0) {
    log(fmt::format(
        "packs: each step also runs {} empty, since {} data ranks × {} in a pass does not divide it", empty,
        data_ranks, shape.packs));
  }
  if (rank.shape.shards_weights) log("shard: the layers' weights and gradients too");
  if (const Index count = std::ssize(rank.shape.recomputed); count > 0) {
    Index blocks = 0;
    for (Index layer = 0; layer < std::ssize(model.layers); ++layer)
      blocks += mesh.has_layer(layer) ? blocks_per_layer : 0;
    log(fmt::format("recompute: {} of {} blocks{}", count, blocks,
                    mesh.is_last_stage() ? "" : " in the first stage"));
  }
  log(fmt::format("memory{}: {}", mesh.size(Group::world) > 1 ? " of rank 0" : "", rank.memory.describe()));
}

}  // namespace sheaf
