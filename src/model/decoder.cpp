#include "model/decoder.hpp"

#include <ranges>

namespace sheaf {

Decoder::Decoder(const ModelContext& context, const RunShape& shape)
    : context_(context), shape_(shape), blocks_(context.spec.layers.size() * blocks_per_layer) {
  Parameters& parameters = context.parameters;
  if (context.mesh.is_first_stage()) {
    embedding_.emplace(context);
  } else {
    parameters.leave_to_others(embedding_name);
  }
  for (Index layer = 0; layer < std::ssize(context.spec.layers); ++layer) {
    if (!context.mesh.has_layer(layer)) {
      parameters.leave_to_others(context.layer_prefix(layer));
      continue;
    }
    parameters.begin_layer(layer);
    Layer blocks = build_layer(context, layer);
    std::ranges::move(blocks, blocks_.begin() + layer * blocks_per_layer);
  }
  if (context.mesh.is_last_stage()) {
    const Embedding* embedding = embedding_ ? &*embedding_ : nullptr;
    if (context.spec.has_mtp && embedding == nullptr) embedding = &mtp_embedding_.emplace(context);
    parameters.begin_layer(std::ssize(context.spec.layers));
    head_.emplace(context, embedding);
    if (context.spec.has_mtp) multi_token_.emplace(context, *embedding, *head_);
  } else {
    parameters.leave_to_others("model.norm.");
    parameters.leave_to_others(head_name);
  }
  if (!multi_token_) parameters.leave_to_others(multi_token_prefix);
  for (Index unused = 0; unused < context.spec.unused_layers; ++unused)
    parameters.leave_to_others(fmt::format("model.layers.{}.", std::ssize(context.spec.layers) + unused));
}

/// Of two blocks in a layer that are both recomputed, the first writes the second's input again.
bool Decoder::keeps_input(Index block) const {
  return has_backward(block) &&
         (block % blocks_per_layer == 0 || !is_recomputed(block - 1) || !is_recomputed(block));
}

Decoder::BufferSet Decoder::take_streams(Arena& saved, const Microbatch& largest) const {
  const auto take = [&] {
    return saved.matrix(context_.type, largest.table().rows / context_.shape.tensor,
                        context_.spec.stream_width());
  };
  const IndexRange blocks = context_.mesh.layers_of(largest.stage).times(blocks_per_layer);
  BufferSet set{.blocks = blocks,
                .arenas = std::vector<Arenas>(blocks.count),
                .grad = shape_.trains ? take() : Matrix{}};
  std::array<Matrix, blocks_per_layer> passing;
  for (Index i = blocks.first; i <= blocks.end(); ++i) {
    // An output may be on its way to the next stage while the next input arrives.
    const bool is_kept = i < blocks.end() ? keeps_input(i) : shape_.trains || !is_last(largest);
    Matrix& shared = passing.at(i % blocks_per_layer);
    if (!is_kept && !shared) shared = take();
    set.stream.push_back(is_kept ? take() : shared);
  }
  return set;
}

void Decoder::bind(Arenas& arenas, const std::vector<Microbatch>& in_flight) {
  sets_.clear();
  for (const Microbatch& mb : in_flight) sets_.push_back(take_streams(arenas.saved, mb));

  const Microbatch& largest = in_flight.front();
  saved_bytes_.resize(blocks_.size());
  const Index scratch_start = arenas.scratch.used();
  const auto plan = [&](BufferSet& set, Index i) {
    const Arenas& start = set.arenas[i - set.blocks.first] = arenas;
    blocks_[i]->plan(largest, arenas, set.stream[i - set.blocks.first]);
    saved_bytes_[i] = arenas.saved.used() - start.saved.used();
    arenas.scratch.rewind(scratch_start);
  };
  for (BufferSet& set : sets_) {
    arenas.open_expert_slots();
    for (Index i = set.blocks.first; i < set.blocks.end(); ++i) {
      if (keeps_activations(i)) plan(set, i);
    }
    arenas.close_expert_slots();
  }
  // The other blocks' activations last for one layer, so the layers share their memory. The head's follows
  // that of the last stage's last such layer, which it leaves as it is.
  const Index shared_start = arenas.saved.used();
  for (BufferSet& set : std::views::reverse(sets_)) {
    for (Index i = set.blocks.first; i < set.blocks.end(); ++i) {
      if (keeps_activations(i)) continue;
      if (i % blocks_per_layer == 0 || keeps_activations(i - 1)) arenas.saved.rewind(shared_start);
      plan(set, i);
    }
  }
  end_arenas_ = arenas;
  if (embedding_) embedding_->plan(largest, arenas);
  arenas.scratch.rewind(scratch_start);
  if (multi_token_ && shape_.trains) {
    multi_token_->plan(largest, arenas, output(largest));
  } else if (head_) {
    head_->lay_out(largest, arenas, output(largest));
  }
}

void Decoder::run_block(const Microbatch& mb, Index block, bool again) const {
  const bool is_wanted = !again || (block + 1 < set_of(mb).blocks.end() && !keeps_input(block + 1));
  blocks_[block]->forward(mb, arenas_of(mb, block), stream(mb, block),
                          is_wanted ? stream(mb, block + 1) : Matrix{});
}

void Decoder::forward(const Microbatch& mb, const Fetch& fetch) const {
  const IndexRange layers = context_.mesh.layers_of(mb.stage);
  const auto start = [&](Index layer) { return layers.contains(layer) ? fetch(layer) : Event{}; };
  Event fetched = start(layers.first);
  if (mb.stage == 0) embedding_->forward(mb, end_arenas_, input(mb));
  for (Index layer = layers.first; layer < layers.end(); ++layer) {
    const ProfilerRange range("Layer", layer, "forward");
    context_.mesh.wait(fetched);
    fetched = start(layer + 1);
    for (Index i = 0; i < blocks_per_layer; ++i) run_block(mb, layer * blocks_per_layer + i);
  }
}

void Decoder::score(const Microbatch& mb) const {
  if (is_last(mb)) head_->forward(mb, end_arenas_, output(mb));
}

void Decoder::logits(const Microbatch& mb, Index row, const Matrix& out) const {
  head_->logits(end_arenas_, output(mb).row_range(row, 1), out);
}

void Decoder::head_backward(const Microbatch& mb) const {
  const Matrix grad = gradient(mb);
  if (is_last(mb) && multi_token_) {
    multi_token_->forward_backward(mb, end_arenas_, output(mb), grad);
  } else if (is_last(mb)) {
    head_->forward_backward(mb, end_arenas_, output(mb), grad);
  }
}

void Decoder::backward(const Microbatch& mb, const Fetch& fetch,
                       const std::function<void(Index)>& completed) const {
  const Matrix grad = gradient(mb);
  const IndexRange layers = context_.mesh.layers_of(mb.stage);
  const auto is_reached = [&](Index layer) {
    return layers.contains(layer) && has_backward(layer * blocks_per_layer);
  };
  const auto start = [&](Index layer) { return is_reached(layer) ? fetch(layer) : Event{}; };
  Event fetched = start(layers.end() - 1);
  if (is_last(mb)) completed(layers.end());

  // On the last stage no other microbatch has come since, so the last layer to use the shared memory still
  // has it.
  bool in_place = is_last(mb);
  for (Index layer = layers.end() - 1; is_reached(layer); --layer) {
    const IndexRange blocks = IndexRange{layer, 1}.times(blocks_per_layer);
    const ProfilerRange range("Layer", layer, "backward");
    context_.mesh.wait(fetched);
    fetched = start(layer - 1);
    bool shares_memory = false;
    for (Index i = blocks.first; i < blocks.end(); ++i) {
      if (is_recomputed(i) && !in_place) run_block(mb, i, true);
      shares_memory = shares_memory || is_recomputed(i);
    }
    in_place = in_place && !shares_memory;
    for (Index i = blocks.end(); i-- > blocks.first;)
      blocks_[i]->backward(mb, arenas_of(mb, i), stream(mb, i), grad);
    completed(layer);
  }

  if (mb.stage == 0 && shape_.tuning.lowest_layer < 0)
    embedding_->backward(mb, end_arenas_, grad, multi_token_ || (head_ && context_.spec.tied_head));
  // A microbatch leaves a rank through the first of its stages.
  if (mb.stage < context_.mesh.keys().pipeline) completed(Parameters::no_layer);
}

}  // namespace sheaf
