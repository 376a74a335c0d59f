#include "engine/rank_state.hpp"

#include "batch/batch.hpp"
#include "core/error.hpp"
#include "kernels/pieces.hpp"
#include "parallel/pipeline.hpp"

namespace sheaf {

RankState::RankState(const Deck& deck, const RunShape& run_shape, Backend& backend, const Mesh& mesh)
    : shape(run_shape),
      gradient_clip(deck.optimizer.clip),
      model(deck.model, shape, backend, mesh),
      sharding(model.parameters, mesh, shape.type, shape.trains, deck.optimizer.name == OptimizerName::muon,
               shape.shards_weights ? std::ssize(deck.model.layers) : 0) {
  const Rates rates(deck.optimizer, deck.vision.lr);
  optimizer = deck.optimizer.name == OptimizerName::muon
                  ? make_muon(backend, mesh, sharding, deck.optimizer, rates)
                  : make_adamw(mesh.device(), sharding, deck.optimizer, rates);
  std::array<Arena, owner_count> counters;
  lay_out(counters);
  std::ranges::transform(counters, memory.sizes.begin(), &Arena::peak);
  memory.sizes.at(index_of(Owner::activations)) -= activations_in_gradients();
}

/// In a step of one microbatch, the last layers' activations are done with before the first layers have a
/// gradient. So the gradients follow the activations in memory, and start that much early.
Index RankState::activations_in_gradients() const {
  // Otherwise the activations end with memory that all layers use.
  const bool in_order =
      shape.recomputed.empty() && mesh().size(Group::expert) == 1 && mesh().keys().stages() == 1;
  if (shape.microbatches > 1 || !in_order) return 0;
  const Index layers = std::ssize(model.context.spec.layers);
  const Index bytes = sharding.shareable_bytes([&](Index layer) {
    return layer + 1 < layers ? memory.bytes(Owner::activations) - model.decoder.saved_start(layer + 1) : 0;
  });
  return bytes / Arena::alignment * Arena::alignment;
}

void RankState::allocate() {
  const Device& device = mesh().device();
  const auto take = [&](Owner owner, Index more = 0) {
    return blocks_.at(index_of(owner)) = device.allocate(
               std::string("Memory::") + owner_names.at(index_of(owner)), memory.bytes(owner) + more);
  };
  try {
    for (const Owner owner : {Owner::weights, Owner::moments, Owner::scratch, Owner::inputs}) take(owner);
    const Device::Block both = take(Owner::activations, memory.bytes(Owner::gradients));
    blocks_.at(index_of(Owner::gradients)) = {
        both, static_cast<std::byte*>(both.get()) + memory.bytes(Owner::activations)};
  } catch (const std::exception&) {
    fail(
        "the run needs {}, and that much is not free; is another program using the device, or on Grace the "
        "page cache?",
        memory.describe());
  }
  for (std::size_t i = 0; i < owner_count; ++i) arenas_.at(i) = Arena(blocks_.at(i).get());
  for (const Owner owner : {Owner::weights, Owner::gradients, Owner::moments, Owner::inputs})
    device.fill(block(owner), 0, memory.bytes(owner));
  lay_out(arenas_);
  // Or guard gaps would lie in the gradients.
  arenas_.at(index_of(Owner::activations)).rewind(memory.bytes(Owner::activations));
  device.upload<float>(buffers.inverse_frequencies, model.context.spec.inverse_frequencies);
}

void RankState::lay_out(std::array<Arena, owner_count>& arenas) {
  auto& [weights, gradients, moments, activations, scratch, inputs] = arenas;
  sharding.bind(weights, gradients, scratch);
  optimizer->bind(moments, scratch);

  const ModelSpec& spec = model.context.spec;
  buffers = {.scalars = inputs.take<StepScalars>(1),
             .totals = inputs.take<StepTotals>(1),
             .inverse_frequencies = inputs.take<float>(std::ssize(spec.inverse_frequencies))};
  if (shape.encoder) {
    buffers.encoded = activations.matrix(shape.type, shape.encoder->step_tokens, spec.hidden);
    if (mesh().is_first_stage() && mesh().rank(Group::tensor) == 0)
      buffers.embeddings =
          activations.matrix(shape.type, shape.microbatches * shape.microbatch.own_rows(), spec.hidden);
  }
  const ParallelKeys& keys = mesh().keys();
  for (Index round = keys.virtual_stages; round-- > 0;) {
    const Index stage = round * keys.pipeline + mesh().rank(Group::pipeline);
    const Index sets = shape.trains ? microbatches_in_flight(keys, stage, shape.microbatches) : 1;
    buffers.sets_of_stage[stage] = {std::ssize(buffers.in_flight), sets};
    for (Index set = 0; set < sets; ++set) add_buffer_set(inputs, activations, stage);
  }
  model.loads.bind(inputs);

  Arenas layers{activations, scratch};
  if (model.encoder) {
    // It runs before and after the microbatches, so it shares their scratch.
    model.encoder->bind(layers);
    layers.scratch.rewind(scratch.used());
  }
  model.decoder.bind(layers, buffers.in_flight);
  activations = layers.saved;
  scratch = layers.scratch;
}

void RankState::add_buffer_set(Arena& inputs, Arena& saved, Index stage) {
  const MicrobatchShape& bounds = shape.microbatch;
  const Index rows = bounds.rows();
  const Index own_rows = bounds.own_rows();
  std::int32_t* const data =
      buffers.rows.emplace_back(inputs.take<std::int32_t>(HostMicrobatch::arrays(bounds) * rows));
  const auto array = [&](Index index) { return data + index * rows; };
  const PieceTable whole = lay_out_table(inputs, bounds.slots(), rows, bounds.pack_rows);
  Microbatch mb{
      .rows = lay_out_zigzag(inputs, whole, own_rows, mesh().rank(Group::context), bounds.context,
                             bounds.alignment),
      .tokens = array(HostMicrobatch::tokens),
      .by_token = array(HostMicrobatch::by_token),
      .ngrams = array(HostMicrobatch::first_ngram(bounds)),
      .scalars = buffers.scalars,
      .targets = bounds.context > 1 ? inputs.take<std::int32_t>(own_rows) : array(HostMicrobatch::targets),
      .target_rows = {array(HostMicrobatch::target_rows)},
      .token_losses = saved.take<float>(own_rows),
      .router_losses = saved.take<float>(own_rows),
      .angles = saved.matrix(DType::f32, own_rows, 2 * std::ssize(model.context.spec.inverse_frequencies)),
      .stage = stage,
      .buffer_set = std::ssize(buffers.in_flight)};
  if (const Index first = HostMicrobatch::first_shifted(bounds); bounds.has_mtp)
    mb.shifted = {
        array(first), array(first + 1), array(first + 2), saved.take<float>(own_rows), {array(first + 3)}};
  if (const ModelSpec& spec = model.context.spec; bounds.fetches_ngrams)
    mb.ngram_values = inputs.matrix(shape.type, rows, bounds.ngram_heads * spec.find<NgramSpec>()->head_size);
  if (shape.encoder)
    mb.images = {array(HostMicrobatch::positions), rows, array(HostMicrobatch::places), buffers.embeddings};
  buffers.in_flight.push_back(mb);
}

}  // namespace sheaf
