#include "model/vocabulary.hpp"

#include "kernels/embedding.hpp"
#include "kernels/rows.hpp"
#include "parallel/row_exchange.hpp"

namespace sheaf {
namespace {

Parameter& declare_vocabulary(const ModelContext& context, const char* name, Group holders) {
  const ModelSpec& spec = context.spec;
  return context.parameters.matrix(holders).add_rows(name, {spec.vocabulary, spec.hidden},
                                                     context.tensor_range(spec.vocabulary));
}

const Parameter& declare_embedding(const ModelContext& context) {
  return declare_vocabulary(
      context, embedding_name,
      context.spec.tied_head || context.spec.has_mtp ? Group::embedding : Group::replicas);
}

const Parameter& declare_head(const ModelContext& context, const Embedding* embedding) {
  if (!context.spec.tied_head) return declare_vocabulary(context, head_name, Group::replicas);
  return embedding != nullptr ? embedding->weight() : declare_embedding(context);
}

EmbeddingArgs embedding_args(const ModelContext& context, const Microbatch& mb) {
  return {mb.rows, mb.tokens, mb.by_token, context.tensor_range(context.spec.vocabulary).first};
}

}  // namespace

Embedding::Embedding(const ModelContext& context) : context_(context), weight_(declare_embedding(context)) {}

Matrix Embedding::all_rows(const Microbatch& mb, Arenas& arenas, const Matrix& own) const {
  return context_.shape.tensor > 1 || context_.spec.streams > 1
             ? arenas.scratch.matrix(context_.type, mb.table().rows, context_.spec.hidden)
             : own;
}

Matrix Embedding::one_stream(const Matrix& all, const Matrix& own) const {
  return context_.spec.streams > 1 ? own_rows(context_.mesh[Group::tensor], all) : own;
}

void Embedding::scale(const Matrix& rows) const {
  if (const float factor = context_.spec.embedding_scale; factor != 1)
    add_scaled(context_.device(), factor, rows, {}, rows);
}

void Embedding::forward(const Microbatch& mb, Arenas arenas, const Matrix& out) const {
  const Matrix all = all_rows(mb, arenas, out);
  const PartScope part(Part::embedding, {all, all});
  embed(context_.device(), embedding_args(context_, mb), weight_.value(), all);
  if (mb.images.embeddings) move_image_rows(context_.device(), mb.rows, mb.images, false, all);
  const Matrix own = one_stream(all, out);
  context_.mesh[Group::tensor].reduce_scatter(all.data, own.data, own.rows * own.stride,
                                              element_of(own.type));
  scale(own);
  if (own.cols < out.cols) spread_to_streams(context_.device(), {}, own, {}, out);
}

void Embedding::backward(const Microbatch& mb, Arenas arenas, const Matrix& grad, bool started) const {
  const Matrix all = all_rows(mb, arenas, grad);
  const Matrix zeroed = mb.accumulate || started ? Matrix{} : weight_.grad;
  const PartScope part(Part::embedding, {all, all, all, zeroed});
  const Matrix own = one_stream(all, grad);
  if (own.cols < grad.cols) sum_streams(context_.device(), {}, grad, own);
  scale(own);
  context_.mesh[Group::tensor].all_gather(own.data, all.data, bytes_of(own));
  if (zeroed) context_.device().fill(zeroed.data, 0, bytes_of(zeroed));
  embed_backward(context_.device(), embedding_args(context_, mb), all, weight_.grad);
  if (mb.images.embeddings) move_image_rows(context_.device(), mb.rows, mb.images, true, all);
}

LmHead::LmHead(const ModelContext& context, const Embedding* embedding)
    : context_(context),
      head_(context.operations.head(
          {context.type, context.spec.vocabulary, context.spec.hidden, context.shape.own_rows()},
          context.mesh[Group::tensor])),
      weight_(declare_head(context, embedding)),
      norm_(context, "model.norm") {}

LmHead::Buffers LmHead::lay_out(const Microbatch& mb, Arenas& arenas, const Matrix& x) const {
  const InputNorm::Buffers norm = norm_.lay_out(arenas, x, InputNorm::Readers::any);
  const Index rows = norm.d_normed.rows;
  Arena& scratch = arenas.scratch;
  Buffers b{norm,
            {.weight = weight_.value(), .workspace = arenas.workspace(head_)},
            {.targets = scratch.take<std::int32_t>(rows), .places = scratch.take<std::int32_t>(rows)},
            scratch.take<float>(rows),
            scratch.matrix(x.type, rows, context_.spec.hidden)};
  aim(b, mb.targets, mb.target_rows, mb.token_losses);
  return b;
}

void LmHead::aim(Buffers& b, const std::int32_t* targets, const TargetRows& target_rows,
                 float* losses) const {
  b.head.targets = targets;
  b.head.losses = losses;
  b.picked.rows = target_rows.rows;
  b.picked.count = context_.shape.head_rows(target_rows.count, b.spare.rows);
}

Matrix LmHead::scaled(const Matrix& x, const Matrix& out) const {
  if (context_.spec.logit_scale == 1) return x;
  add_scaled(context_.device(), context_.spec.logit_scale, x, {}, out);
  return out;
}

void LmHead::score(const Buffers& b, const float* scale, bool accumulate) const {
  const Device& device = context_.device();
  const Matrix& all = b.norm.normed.x;
  const Index rows = b.picked.count;
  const bool picks = rows < all.rows;
  // `d_normed` is free until the gradient is scattered there.
  const Matrix x = picks ? b.norm.d_normed.row_range(0, rows) : all;
  const Matrix dx = picks ? b.spare.row_range(0, rows) : b.norm.d_normed;
  const bool trains = scale != nullptr;
  const PartScope part(Part::head, {x, weight_.value(), trains ? b.norm.d_normed : Matrix{},
                                    trains ? weight_.grad : Matrix{}});
  HeadArgs args = b.head;
  if (picks) {
    pick_targets(device, b.head.targets, all.rows, b.picked);
    gather_rows(device, {all, b.picked.rows}, x);
    args.targets = b.picked.targets;
    args.losses = b.picked_losses;
  }
  args.x = scaled(x, picks ? x : b.spare);
  if (trains) {
    head_.forward_backward(args, {scale, dx, weight_.grad, accumulate});
    scaled(dx, dx);
  } else {
    head_.forward(args);
  }
  if (!picks) return;
  const auto column = [](float* values, Index count) { return Matrix{values, DType::f32, count, 1, 1}; };
  gather_rows(device, {column(b.picked_losses, rows), b.picked.places}, column(b.head.losses, all.rows));
  if (trains) gather_rows(device, {dx, b.picked.places}, b.norm.d_normed);
}

void LmHead::forward(const Microbatch& mb, Arenas arenas, const Matrix& x) const {
  const Buffers b = lay_out(mb, arenas, x);
  norm_.forward(b.norm);
  score(b);
}

void LmHead::logits(Arenas arenas, const Matrix& x, const Matrix& out) const {
  const Buffers b = lay_out({}, arenas, x);
  norm_.forward(b.norm);
  context_.backend.multiply(linear(scaled(b.norm.normed.x, b.spare), weight_.value(), out));
}

void LmHead::forward_backward(const Microbatch& mb, Arenas arenas, const Matrix& x,
                              const Matrix& grad) const {
  const Buffers b = lay_out(mb, arenas, x);
  norm_.forward(b.norm);
  score(b, &mb.scalars->inverse_targets, mb.accumulate);
  norm_.backward(b.norm, mb.accumulate, grad);
}

}  // namespace sheaf
