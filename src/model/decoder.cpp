#include "model/decoder.hpp"

#include "model/blocks.hpp"

namespace sheaf {

Decoder::Decoder(const ModelConfig& config, DType type, bool fp8, const PassShape& shape, Keep keep,
                 Backend& backend, const Mesh& mesh, const std::optional<EncoderShape>& encoder)
    : keep_(keep),
      layers_(layers_of_stage(mesh.keys(), std::ssize(config.layers), mesh.rank(Group::pipeline))),
      operations_(backend, mesh, config, type, fp8, shape),
      parameters_(config.init_std),
      context_{config, type, shape, backend, mesh, operations_, parameters_, loads_} {
  if (mesh.is_first_stage()) {
    embedding_.emplace(context_);
  } else {
    parameters_.leave_to_others("model.embed_tokens.weight");
  }
  for (Index layer = 0; layer < std::ssize(config.layers); ++layer) {
    if (!layers_.contains(layer)) {
      parameters_.leave_to_others(context_.layer_prefix(layer));
      continue;
    }
    const LayerKind& kind = config.layers[layer];
    parameters_.begin_layer(layer);
    blocks_.push_back(
        (kind.mixer == MixerKind::attention ? make_attention_block : make_delta_block)(context_, layer));
    blocks_.push_back((kind.routed ? make_moe_block : make_mlp_block)(context_, layer));
  }
  if (mesh.is_last_stage()) {
    const Embedding* embedding = embedding_ ? &*embedding_ : nullptr;
    if (config.has_mtp && embedding == nullptr) embedding = &last_embedding_.emplace(context_);
    parameters_.begin_layer(layers_.end());
    scorer_.emplace(context_, embedding);
    if (config.has_mtp) multi_token_.emplace(context_, *embedding, *scorer_);
  } else {
    parameters_.leave_to_others("model.norm.weight");
    parameters_.leave_to_others("lm_head.weight");
  }
  if (!multi_token_) parameters_.leave_to_others("mtp.");
  if (encoder) encoder_.emplace(context_, *encoder);
  buckets_.emplace(parameters_, mesh, type);
}

void Decoder::bind(Arenas& arenas, Arena& state, const std::vector<Pass>& frames) {
  loads_.count = std::ssize(context_.config.all_layers()) * context_.config.moe.experts;
  loads_.step = state.take<std::int32_t>(loads_.count);
  loads_.previous = state.take<std::int32_t>(loads_.count);

  if (encoder_) {
    // It runs before and after the passes, so it shares their scratch.
    const Index mark = arenas.scratch.used();
    encoder_->bind(arenas);
    arenas.scratch.rewind(mark);
  }

  const Pass& largest = frames.front();
  const auto take_stream = [&] {
    return arenas.saved.matrix(context_.type, largest.table().rows / context_.shape.tensor,
                               context_.config.hidden);
  };
  grad_ = keep_ == Keep::nothing ? Matrix{} : take_stream();
  frames_.assign(frames.size(), {});
  for (Frame& frame : frames_) {
    for (std::size_t i = 0; i <= blocks_.size(); ++i) {
      const bool kept =
          keep_ == Keep::everything || (keep_ == Keep::layer_inputs && i % blocks_per_layer == 0);
      frame.stream.push_back(kept || i < blocks_per_layer ? take_stream()
                                                          : frame.stream[i - blocks_per_layer]);
    }
  }

  const Index saved_start = arenas.saved.used();
  const Index scratch_start = arenas.scratch.used();
  for (Frame& frame : frames_) {
    for (std::size_t i = 0; i < blocks_.size(); ++i) {
      if (keep_ != Keep::everything && i % blocks_per_layer == 0) arenas.saved.rewind(saved_start);
      frame.arenas.push_back(arenas);
      blocks_[i]->plan(arenas, largest);
      arenas.scratch.rewind(scratch_start);
    }
  }
  end_arenas_ = arenas;
  if (embedding_) embedding_->plan(arenas, largest);
  arenas.scratch.rewind(scratch_start);
  if (multi_token_ && keep_ != Keep::nothing) {
    multi_token_->plan(arenas, largest);
  } else if (scorer_) {
    scorer_->plan(arenas, largest);
  }
}

std::vector<Region> Decoder::regions() const {
  std::vector<Region> regions;
  for (const auto& block : blocks_) std::ranges::copy(block->regions(), std::back_inserter(regions));
  if (multi_token_) std::ranges::copy(multi_token_->regions(), std::back_inserter(regions));
  return regions;
}

void Decoder::run_block(const Pass& pass, std::size_t block) const {
  blocks_[block]->forward(pass, frames_.at(pass.frame).arenas[block], stream(pass, block),
                          stream(pass, block + 1));
}

void Decoder::forward(const Pass& pass) const {
  if (embedding_) embedding_->forward(pass, end_arenas_, input(pass));
  for (Index layer = layers_.first; layer < layers_.end(); ++layer) {
    const ProfilerRange range("Layer", layer, "forward");
    const std::size_t first = (layer - layers_.first) * blocks_per_layer;
    for (std::size_t block = first; block < first + blocks_per_layer; ++block) run_block(pass, block);
  }
}

void Decoder::score(const Pass& pass) const {
  if (scorer_) scorer_->forward(pass, end_arenas_, output(pass));
}

void Decoder::backward(const Pass& pass) const {
  const Matrix grad = gradient(pass);
  const auto completed = [&](Index layer) {
    if (pass.reduce) buckets_->start_reducing(layer);
  };
  if (multi_token_) {
    multi_token_->forward_backward(pass, end_arenas_, output(pass), grad);
  } else if (scorer_) {
    scorer_->forward_backward(pass, end_arenas_, output(pass), grad);
  }
  completed(layers_.end());

  for (Index layer = layers_.end() - 1; layer >= layers_.first; --layer) {
    const ProfilerRange range("Layer", layer, "backward");
    const std::size_t first = (layer - layers_.first) * blocks_per_layer;
    // On the last stage no other pass has come since the last layer ran, so its buffers are in place.
    const bool in_place = keep_ == Keep::everything || (scorer_ && layer == layers_.end() - 1);
    for (std::size_t block = first; !in_place && block < first + blocks_per_layer; ++block)
      run_block(pass, block);
    for (std::size_t block = first + blocks_per_layer; block-- > first;) {
      blocks_[block]->backward(pass, frames_.at(pass.frame).arenas[block], stream(pass, block), grad);
    }
    completed(layer);
  }

  if (embedding_)
    embedding_->backward(pass, end_arenas_, grad, multi_token_ || (scorer_ && context_.config.tied_head));
  completed(Parameters::no_layer);
  if (!pass.reduce) return;
  pass.run_part(Part::exchange, {}, [&] { buckets_->finish_reducing(); });
}

}  // namespace sheaf
