#include "model/decoder.hpp"

namespace sheaf {

Decoder::Decoder(const ModelContext& context, const RunShape& shape)
    : context_(context), shape_(shape), layers_(context.mesh.own_layers(std::ssize(context.spec.layers))) {
  Parameters& parameters = context.parameters;
  if (context.mesh.is_first_stage()) {
    embedding_.emplace(context);
  } else {
    parameters.leave_to_others(embedding_name);
  }
  for (Index layer = 0; layer < std::ssize(context.spec.layers); ++layer) {
    if (!layers_.contains(layer)) {
      parameters.leave_to_others(context.layer_prefix(layer));
      continue;
    }
    parameters.begin_layer(layer);
    for (std::unique_ptr<Block>& block : build_layer(context, layer)) blocks_.push_back(std::move(block));
  }
  if (context.mesh.is_last_stage()) {
    const Embedding* embedding = embedding_ ? &*embedding_ : nullptr;
    if (context.spec.has_mtp && embedding == nullptr) embedding = &mtp_embedding_.emplace(context);
    parameters.begin_layer(layers_.end());
    head_.emplace(context, embedding);
    if (context.spec.has_mtp) multi_token_.emplace(context, *embedding, *head_);
  } else {
    parameters.leave_to_others("model.norm.weight");
    parameters.leave_to_others(head_name);
  }
  if (!multi_token_) parameters.leave_to_others(multi_token_prefix);
}

/// Of two blocks in a layer that are both recomputed, the first writes the second's input again.
bool Decoder::keeps_input(std::size_t block) const {
  if (block == blocks_.size()) return shape_.trains;
  return has_backward(block) &&
         (block % blocks_per_layer == 0 || !is_recomputed(block - 1) || !is_recomputed(block));
}

void Decoder::bind(Arenas& arenas, const std::vector<Microbatch>& in_flight) {
  const Microbatch& largest = in_flight.front();
  const auto take_stream = [&] {
    return arenas.saved.matrix(context_.type, largest.table().rows / context_.shape.tensor,
                               context_.spec.hidden);
  };
  grad_ = shape_.trains ? take_stream() : Matrix{};
  sets_.assign(in_flight.size(), {.arenas = std::vector<Arenas>(blocks_.size())});
  for (BufferSet& set : sets_) {
    std::array<Matrix, blocks_per_layer> passing;
    for (std::size_t i = 0; i <= blocks_.size(); ++i) {
      Matrix& shared = passing.at(i % blocks_per_layer);
      if (!keeps_input(i) && !shared) shared = take_stream();
      set.stream.push_back(keeps_input(i) ? take_stream() : shared);
    }
  }

  saved_bytes_.resize(blocks_.size());
  const Index scratch_start = arenas.scratch.used();
  const auto plan = [&](BufferSet& set, std::size_t i) {
    set.arenas[i] = arenas;
    blocks_[i]->plan(largest, arenas, set.stream[i]);
    saved_bytes_[i] = arenas.saved.used() - set.arenas[i].saved.used();
    arenas.scratch.rewind(scratch_start);
  };
  for (BufferSet& set : sets_) {
    arenas.open_expert_slots();
    for (std::size_t i = 0; i < blocks_.size(); ++i) {
      if (keeps_activations(i)) plan(set, i);
    }
    arenas.close_expert_slots();
  }
  // The other blocks' activations last for one layer, so the layers share their memory.
  const Index shared_start = arenas.saved.used();
  for (BufferSet& set : sets_) {
    for (std::size_t i = 0; i < blocks_.size(); ++i) {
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

void Decoder::run_block(const Microbatch& mb, std::size_t block, bool again) const {
  blocks_[block]->forward(mb, sets_.at(mb.buffer_set).arenas[block], stream(mb, block),
                          again && keeps_input(block + 1) ? Matrix{} : stream(mb, block + 1));
}

void Decoder::forward(const Microbatch& mb) const {
  if (embedding_) embedding_->forward(mb, end_arenas_, input(mb));
  for (std::size_t first = 0; first < blocks_.size(); first += blocks_per_layer) {
    const ProfilerRange range("Layer", layer_of(first), "forward");
    for (std::size_t i = first; i < first + blocks_per_layer; ++i) run_block(mb, i);
  }
}

void Decoder::score(const Microbatch& mb) const {
  if (head_) head_->forward(mb, end_arenas_, output(mb));
}

void Decoder::logits(const Microbatch& mb, Index row, const Matrix& out) const {
  head_->logits(end_arenas_, output(mb).row_range(row, 1), out);
}

void Decoder::head_backward(const Microbatch& mb) const {
  const Matrix grad = gradient(mb);
  if (multi_token_) {
    multi_token_->forward_backward(mb, end_arenas_, output(mb), grad);
  } else if (head_) {
    head_->forward_backward(mb, end_arenas_, output(mb), grad);
  }
}

void Decoder::backward(const Microbatch& mb, const std::function<void(Index)>& completed) const {
  const Matrix grad = gradient(mb);
  completed(layers_.end());

  // On the last stage no other microbatch has come since, so the last layer to use the shared memory still
  // has it.
  bool in_place = head_.has_value();
  for (std::size_t end = blocks_.size(); end > 0 && has_backward(end - 1); end -= blocks_per_layer) {
    const std::size_t first = end - blocks_per_layer;
    const ProfilerRange range("Layer", layer_of(first), "backward");
    bool shares_memory = false;
    for (std::size_t i = first; i < end; ++i) {
      if (is_recomputed(i) && !in_place) run_block(mb, i, true);
      shares_memory = shares_memory || is_recomputed(i);
    }
    in_place = in_place && !shares_memory;
    for (std::size_t i = end; i-- > first;)
      blocks_[i]->backward(mb, sets_.at(mb.buffer_set).arenas[i], stream(mb, i), grad);
    completed(layer_of(first));
  }

  if (embedding_ && shape_.tuning.lowest_layer < 0)
    embedding_->backward(mb, end_arenas_, grad, multi_token_ || (head_ && context_.spec.tied_head));
  completed(Parameters::no_layer);
}

}  // namespace sheaf
