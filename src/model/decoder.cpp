#include "model/decoder.hpp"

#include "kernels/embedding.hpp"
#include "model/blocks.hpp"

namespace sheaf {

Decoder::Decoder(const ModelConfig& config, DType type, const PassShape& shape, Keep keep, Backend& backend)
    : keep_(keep),
      operations_(backend, config, type, shape),
      parameters_(type, config.init_std),
      context_{config, type, shape, backend, operations_, parameters_},
      embedding_(parameters_.matrix({{"model.embed_tokens.weight", config.vocabulary}}, config.hidden)),
      head_(config.tied_head ? embedding_
                             : parameters_.matrix({{"lm_head.weight", config.vocabulary}}, config.hidden)),
      final_norm_(context_, "model.norm") {
  for (Index layer = 0; const LayerKind& kind : config.layers) {
    stages_.push_back({.block = (kind.mixer == MixerKind::attention ? make_attention_block
                                                                    : make_delta_block)(context_, layer)});
    stages_.push_back({.block = (kind.routed ? make_moe_block : make_mlp_block)(context_, layer)});
    ++layer;
  }
}

void Decoder::bind(Arenas& arenas, const PieceTable& table) {
  const auto stream = [&] { return arenas.saved.matrix(context_.type, table.rows, context_.config.hidden); };
  for (std::size_t i = 0; i < stages_.size(); ++i) {
    const bool kept = keep_ == Keep::everything || (keep_ == Keep::layer_inputs && i % stages_per_layer == 0);
    stages_[i].input = kept || i < stages_per_layer ? stream() : stages_[i - stages_per_layer].input;
  }
  output_ = stream();
  grad_ = keep_ == Keep::nothing ? Matrix{} : stream();

  const Index saved_start = arenas.saved.used();
  const Index scratch_start = arenas.scratch.used();
  for (std::size_t i = 0; i < stages_.size(); ++i) {
    if (keep_ != Keep::everything && i % stages_per_layer == 0) arenas.saved.rewind(saved_start);
    stages_[i].arenas = arenas;
    stages_[i].block->plan(arenas, table);
    arenas.scratch.rewind(scratch_start);
  }
  head_arenas_ = arenas;
  lay_out_head(arenas, table.rows);
}

std::vector<Region> Decoder::regions() const {
  std::vector<Region> regions;
  for (const Stage& stage : stages_) std::ranges::copy(stage.block->regions(), std::back_inserter(regions));
  return regions;
}

Decoder::HeadBuffers Decoder::lay_out_head(Arenas& arenas, Index rows) const {
  return {final_norm_.lay_out(arenas, rows), arenas.workspace(operations_.head())};
}

void Decoder::run_stage(const Pass& pass, std::size_t stage) const {
  const Matrix& out = stage + 1 < stages_.size() ? stages_[stage + 1].input : output_;
  const Index rows = pass.table.rows;
  stages_[stage].block->forward(pass, stages_[stage].arenas, stages_[stage].input.row_range(0, rows),
                                out.row_range(0, rows));
}

HeadArgs Decoder::run_layers(const Pass& pass, const HeadBuffers& head) const {
  const Matrix embedded = stages_.front().input.row_range(0, pass.table.rows);
  embed(context_.device(), pass.table, pass.tokens, embedding_.value(), embedded);
  pass.enqueued(Part::embedding, {embedded, embedded});
  for (std::size_t stage = 0; stage < stages_.size(); ++stage) run_stage(pass, stage);
  final_norm_.forward(pass, head.norm, output_.row_range(0, pass.table.rows));
  return {head.norm.out, head_.value(), pass.targets, pass.token_losses, head.workspace};
}

void Decoder::forward(const Pass& pass) const {
  Arenas arenas = head_arenas_;
  operations_.head().forward(run_layers(pass, lay_out_head(arenas, pass.table.rows)));
}

void Decoder::forward_backward(const Pass& pass) const {
  const Index rows = pass.table.rows;
  const Matrix grad = grad_.row_range(0, rows);
  Arenas arenas = head_arenas_;
  const HeadBuffers head = lay_out_head(arenas, rows);
  operations_.head().forward_backward(
      run_layers(pass, head), {&pass.scalars->inverse_targets, head.norm.d_out, head_.grad, pass.accumulate});
  pass.enqueued(Part::head, {head.norm.out, head.norm.d_out, head_.value(), head_.grad});
  final_norm_.backward(pass, head.norm, output_.row_range(0, rows), grad, false);

  for (std::size_t end = stages_.size(); end > 0; end -= stages_per_layer) {
    const std::size_t first = end - stages_per_layer;
    // The last layer's buffers are still in place.
    if (keep_ == Keep::layer_inputs && end < stages_.size()) {
      for (std::size_t stage = first; stage < end; ++stage) run_stage(pass, stage);
    }
    for (std::size_t stage = end; stage-- > first;) {
      stages_[stage].block->backward(pass, stages_[stage].arenas, stages_[stage].input.row_range(0, rows),
                                     grad);
    }
  }

  // A tied head has already started this gradient.
  const Matrix& d_embedding = embedding_.grad;
  const bool starts = !pass.accumulate && !context_.config.tied_head;
  if (starts)
    context_.device().fill(d_embedding.data, 0, d_embedding.rows * d_embedding.stride * size_of(DType::f32));
  embed_backward(context_.device(), pass.tokens, pass.by_token, grad, d_embedding);
  pass.enqueued(Part::embedding, {grad, grad, grad, starts ? d_embedding : Matrix{}});
}

}  // namespace sheaf
