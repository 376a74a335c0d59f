#include "model/router.hpp"

#include "core/error.hpp"
#include "kernels/stand_in.hpp"

namespace sheaf {
namespace {

/// The shared expert's scalar gate is one more row, so that it needs no GEMM of its own.
Linear declare_scores(const MoeSpec& spec, const ModelContext& context, const std::string& layer) {
  const Index hidden = context.spec.hidden;
  Parameter& weight = context.parameters.matrix(Group::stage)
                          .add_rows(layer + router_name, {spec.experts, hidden}, {0, spec.experts});
  if (spec.has_shared_gate()) weight.add_rows(layer + "mlp.shared_expert_gate.weight", {1, hidden}, {0, 1});
  weight.is_router = true;
  weight.rows = round_up(weight.rows, 8);
  Parameter* bias = nullptr;
  if (spec.biases) {
    bias = &context.parameters.vector(Group::stage, weight.init)
                .add_values(layer + "mlp.gate.bias", {spec.experts}, {0, spec.experts});
    bias->cols = weight.rows;
  }
  return {context, weight, bias, Linear::Fp8::never};
}

Index documents_per_group(BalanceLoss balance, const MicrobatchShape& shape) {
  switch (balance) {
    case BalanceLoss::seq_aux_loss:
      return 1;
    case BalanceLoss::aux_loss:
      return shape.pack_slots;
    case BalanceLoss::global_aux_loss:
      break;
  }
  return shape.slots();
}

}  // namespace

Router::Router(const MoeSpec& spec, const ModelContext& context, Index layer)
    : spec_(spec),
      context_(context),
      layer_(layer),
      group_slots_(documents_per_group(spec.balance, context.shape) * context.shape.pieces_per_document()),
      balance_(spec.balance_of(context.tuning.trains(context.layer_prefix(layer) + router_name))),
      scores_(declare_scores(spec, context, context.layer_prefix(layer))) {
  if (spec.experts != context.loads.shape().back()) fail("all routed layers must have as many experts");
  if (!spec.sigmoid) return;
  Parameter& bias = context.parameters.vector(Group::stage, {});
  bias.is_state = true;
  bias_ = &bias.add_values(context.layer_prefix(layer) + "mlp.gate.e_score_correction_bias", {spec.experts},
                           {0, spec.experts});
  if (spec.bias_rate > 0 && !context.is_frozen(*bias_)) context.loads.balance(layer, *bias_, spec.bias_rate);
}

Router::Buffers Router::lay_out(const Microbatch& mb, Arenas& arenas, const Matrix& x) const {
  Arena& saved = arenas.saved;
  const PieceTable& table = mb.table();
  const Index rows = table.rows;
  return {{.table = table,
           .scores = saved.matrix(DType::f32, rows, scores_.outputs()),
           .experts = spec_.experts,
           .top_k = spec_.top_k,
           .renormalize = spec_.renormalize,
           .sigmoid = spec_.sigmoid,
           .bias = bias_ != nullptr ? bias_->floats() : nullptr,
           .choices = {saved.take<std::int32_t>(rows * spec_.top_k), saved.take<float>(rows * spec_.top_k)},
           .log_normalizer = saved.take<float>(rows),
           .shared_scale = spec_.has_shared_gate() ? saved.take<float>(rows) : nullptr},
          lay_out_tally(saved, table, spec_.experts, spec_.top_k),
          arenas.scratch.matrix(x.type, rows, scores_.outputs()),
          arenas.scratch.take<std::int32_t>(table.slots / group_slots_ * spec_.experts),
          arenas.scratch.take<float>(rows),
          scores_.lay_out(mb, arenas, {x})};
}

void Router::forward(const Buffers& b) const {
  scores_.forward(b.scores, b.args.scores);
  const PartScope part(Part::routing, {b.args.scores});
  route(context_.device(), b.args);
  if (const auto forced = context_.loads.forced.find(layer_); forced != context_.loads.forced.end()) {
    force_choices(context_.device(), b.args.choices, b.args.table.rows,
                  {spec_.experts, spec_.top_k, context_.mesh.size(Group::expert), forced->second}, layer_);
  }
  tally_experts(context_.device(), b.args.table, b.args.choices, b.tally);
}

void Router::permute(const Buffers& b, const Dispatch& dispatch) const {
  const PartScope part(Part::routing);
  build_dispatch(context_.device(), b.args.table, b.args.choices, b.tally, dispatch);
}

void Router::backward(const Microbatch& mb, const Buffers& b, const Dispatch& dispatch,
                      const float* d_weights, const Matrix& dx) const {
  const bool is_global = spec_.balance == BalanceLoss::global_aux_loss;
  // Tensor ranks route the same rows, and their gradients add up.
  const float fraction = 1 / static_cast<float>(context_.shape.tensor);
  const RouterLoss loss{.loads = is_global ? context_.loads.previous(layer_) : b.loads,
                        .group_slots = group_slots_,
                        .balance = balance_ * fraction,
                        .z = spec_.z_coefficient * fraction,
                        .inverse_tokens = &mb.scalars->inverse_tokens,
                        .row_losses = mb.router_losses};
  {
    const PartScope part(Part::routing, {b.args.scores, b.d_scores});
    count_loads(context_.device(), mb.table(), b.tally, group_slots_, b.loads, context_.loads.current(layer_),
                mb.accumulate);
    if (!is_global)
      context_.mesh[Group::context].all_reduce(b.loads, mb.table().slots / group_slots_ * spec_.experts,
                                               Element::i32);
    route_backward(context_.device(), b.args, loss, {dispatch, d_weights, b.d_shared_scale, b.d_scores});
  }
  scores_.backward(b.scores, mb.accumulate, b.d_scores, dx, dx);
}

}  // namespace sheaf
