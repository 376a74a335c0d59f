#include "model/vocabulary.hpp"

#include "kernels/embedding.hpp"
#include "kernels/rows.hpp"

namespace sheaf {
namespace {

Parameter& declare_vocabulary(const ModelContext& context, const char* name, Group holders) {
  const ModelConfig& config = context.config;
  return context.parameters.matrix(holders).add_rows(name, {config.vocabulary, config.hidden},
                                                     context.tensor_share(config.vocabulary));
}

const Parameter& declare_head(const ModelContext& context, const Embedding* embedding) {
  if (!context.config.tied_head) return declare_vocabulary(context, "lm_head.weight", Group::replicas);
  return embedding != nullptr ? embedding->weight() : declare_embedding(context);
}

EmbeddingArgs embedding_args(const ModelContext& context, const Pass& pass) {
  return {pass.rows, pass.tokens, pass.by_token, context.tensor_share(context.config.vocabulary).first};
}

}  // namespace

const Parameter& declare_embedding(const ModelContext& context) {
  return declare_vocabulary(
      context, "model.embed_tokens.weight",
      context.config.tied_head || context.config.has_mtp ? Group::both_ends : Group::replicas);
}

Matrix Embedding::all_rows(Arenas& arenas, const Pass& pass, const Matrix& own) const {
  return context_.shape.tensor > 1
             ? arenas.scratch.matrix(context_.type, pass.table().rows, context_.config.hidden)
             : own;
}

void Embedding::forward(const Pass& pass, Arenas arenas, const Matrix& out) const {
  const Matrix all = all_rows(arenas, pass, out);
  pass.run_part(Part::embedding, {all, all}, [&] {
    embed(context_.device(), embedding_args(context_, pass), weight_.value(), all);
    if (pass.images.embeddings) move_image_rows(context_.device(), pass.rows, pass.images, false, all);
    context_.mesh[Group::tensor].reduce_scatter(all.data, out.data, out.rows * out.stride,
                                                element_of(out.type));
  });
}

void Embedding::backward(const Pass& pass, Arenas arenas, const Matrix& grad, bool started) const {
  const Matrix all = all_rows(arenas, pass, grad);
  const bool starts = !pass.accumulate && !started;
  pass.run_part(Part::embedding, {all, all, all, starts ? weight_.grad : Matrix{}}, [&] {
    context_.mesh[Group::tensor].all_gather(grad.data, all.data, bytes_of(grad));
    if (starts) context_.device().fill(weight_.grad.data, 0, bytes_of(weight_.grad));
    embed_backward(context_.device(), embedding_args(context_, pass), all, weight_.grad);
    if (pass.images.embeddings) move_image_rows(context_.device(), pass.rows, pass.images, true, all);
  });
}

Scorer::Scorer(const ModelContext& context, const Embedding* embedding)
    : head_(context.operations.head()),
      weight_(declare_head(context, embedding)),
      norm_(context, "model.norm") {}

Scorer::Buffers Scorer::lay_out(Arenas& arenas, const Pass& pass) const {
  const Residual::Buffers edge = norm_.lay_out(arenas, pass);
  return {edge, {edge.normed, weight_.value(), pass.targets, pass.token_losses, arenas.workspace(head_)}};
}

void Scorer::forward(const Pass& pass, Arenas arenas, const Matrix& x) const {
  const Buffers b = lay_out(arenas, pass);
  norm_.enter(pass, b.edge, x);
  pass.run_part(Part::head, {b.edge.normed, weight_.value()}, [&] { head_.forward(b.head); });
}

void Scorer::score_backward(const Pass& pass, const Buffers& buffers, const float* scale,
                            bool accumulate) const {
  pass.run_part(Part::head, {buffers.edge.normed, buffers.edge.d_normed, weight_.value(), weight_.grad}, [&] {
    head_.forward_backward(buffers.head, {scale, buffers.edge.d_normed, weight_.grad, accumulate});
  });
}

void Scorer::forward_backward(const Pass& pass, Arenas arenas, const Matrix& x, const Matrix& grad) const {
  const Buffers b = lay_out(arenas, pass);
  norm_.enter(pass, b.edge, x);
  score_backward(pass, b, &pass.scalars->inverse_targets, pass.accumulate);
  norm_.leave_backward(pass, b.edge, x, grad, false);
}

}  // namespace sheaf
