#include "model/multi_token.hpp"

#include "parallel/row_exchange.hpp"

namespace sheaf {
namespace {

/// Every tensor rank holds all of it, and applies it to its own rows.
Parameter& declare_join(const ModelContext& context) {
  const Index hidden = context.spec.hidden;
  return context.parameters.matrix(Group::stage).add_rows("mtp.fc.weight", {hidden, 2 * hidden}, {0, hidden});
}

}  // namespace

MultiToken::MultiToken(const ModelContext& context, const Embedding& embedding, const LmHead& head)
    : context_(context),
      embedding_(embedding),
      head_(head),
      embedding_norm_(context, "mtp.pre_fc_norm_embedding", context.spec.hidden),
      state_norm_(context, "mtp.pre_fc_norm_hidden", context.spec.hidden),
      join_(context, declare_join(context), nullptr, Linear::Fp8::never),
      blocks_(build_layer(context, std::ssize(context.spec.layers))),
      final_norm_(context, "mtp.norm") {}

MultiToken::Buffers MultiToken::lay_out(const Microbatch& mb, Arenas& arenas, const Matrix& x) const {
  const auto take = [&](Index widths) { return arenas.saved.matrix(x.type, x.rows, widths * x.cols); };
  Buffers b{.main = head_.lay_out(mb, arenas, x),
            .own_targets = arenas.saved.take<std::int32_t>(mb.table().rows),
            .embedded = embedding_norm_.lay_out(arenas.scratch, take(1)),
            .joined = take(2),
            .d_joined = take(2),
            .stream = {take(1), take(1), take(1)}};
  b.state = {own_rows(context_.mesh[Group::tensor], b.main.norm.normed.x), {}, b.embedded.partials};
  b.join = join_.lay_out(mb, arenas, {b.joined});
  b.second = b.main;
  b.second.norm = final_norm_.lay_out(arenas, b.stream.back(), InputNorm::Readers::any);
  head_.aim(b.second, mb.rows.ranks > 1 ? b.own_targets : mb.shifted.targets, mb.shifted.target_rows,
            mb.shifted.losses);

  const Index mark = arenas.scratch.used();
  b.embedding = arenas;
  embedding_.plan(mb, arenas);
  for (std::size_t i = 0; i < blocks_.size(); ++i) {
    arenas.scratch.rewind(mark);
    b.blocks.at(i) = arenas;
    blocks_.at(i)->plan(mb, arenas, b.stream.at(i));
  }
  return b;
}

void MultiToken::forward_backward(const Microbatch& mb, Arenas arenas, const Matrix& x,
                                  const Matrix& grad) const {
  const Buffers b = lay_out(mb, arenas, x);
  head_.norm().forward(b.main.norm);
  head_.score(b.main, &mb.scalars->inverse_targets, mb.accumulate);

  // The host has shifted whole documents, so no context rank needs another's rows.
  Microbatch shifted = mb;
  shifted.tokens = mb.shifted.tokens;
  shifted.by_token = mb.shifted.by_token;
  shifted.images = {};
  const Index hidden = x.cols;
  const Index layer = std::ssize(context_.spec.layers);

  mb.forward_region(Scope::step, layer, [&] {
    if (mb.rows.ranks > 1) gather_own(context_.device(), mb.rows, mb.shifted.targets, -1, b.own_targets);
    // stream[0] = fc · [norm(embed(next token)), norm(state)]
    embedding_.forward(shifted, b.embedding, b.embedded.x);
    embedding_norm_.forward(b.embedded, b.joined.col_range(0, hidden));
    state_norm_.forward(b.state, b.joined.col_range(hidden, hidden));
    join_.forward(b.join, b.stream[0]);
    for (std::size_t i = 0; i < blocks_.size(); ++i)
      blocks_.at(i)->forward(mb, b.blocks.at(i), b.stream.at(i), b.stream.at(i + 1));
    final_norm_.forward(b.second.norm);
  });
  head_.score(b.second, &mb.scalars->mtp_scale, true);

  mb.backward_region(Scope::step, layer, [&] {
    // `grad` is free until the end, so it carries this layer's gradient.
    final_norm_.backward(b.second.norm, mb.accumulate, grad);
    for (std::size_t i = blocks_.size(); i-- > 0;)
      blocks_.at(i)->backward(mb, b.blocks.at(i), b.stream.at(i), grad);
    join_.backward(b.join, mb.accumulate, grad, b.d_joined);
    embedding_norm_.backward(b.embedded, mb.accumulate, b.d_joined.col_range(0, hidden), grad);
    embedding_.backward(shifted, b.embedding, grad, context_.spec.tied_head);
    // The tensor ranks are about to sum `d_normed`, so each adds only its own rows.
    state_norm_.backward(b.state, mb.accumulate, b.d_joined.col_range(hidden, hidden),
                         own_rows(context_.mesh[Group::tensor], b.main.norm.d_normed), true);
    head_.norm().backward(b.main.norm, mb.accumulate, grad);
  });
}

}  // namespace sheaf
