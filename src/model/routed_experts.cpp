#include "model/routed_experts.hpp"

#include "model/adapter.hpp"

namespace sheaf {
namespace {

/// One of an expert's matrices: its extents, and the part that this tensor rank holds.
struct ExpertMatrix {
  Index rows;
  Index cols;
  IndexRange own_rows;
  IndexRange own_cols;
};

/// One parameter for this rank's experts, of a tensor in which each expert has `parts` such matrices.
Parameter& declare_experts(const ModelContext& context, Index count, const std::string& name, Index parts,
                           const ExpertMatrix& matrix) {
  const IndexRange own = context.mesh.own_range(count, Group::expert);
  Parameter& weight = context.parameters.matrix(Group::expert_replicas);
  for (Index part = own.first * parts; part < own.end() * parts; ++part) {
    weight.add_rows(name, {count, parts * matrix.rows, matrix.cols},
                    matrix.own_rows.times(1, part * matrix.rows), matrix.own_cols);
  }
  weight.tensors.front().stack = {matrix.rows};
  return weight;
}

}  // namespace

RoutedExperts::Weight::Weight(const ModelContext& context, Index experts, const std::string& name,
                              Index parts, Index outputs, Index inputs, IndexRange own_outputs,
                              IndexRange own_inputs)
    : base(declare_experts(context, experts, name, parts, {outputs, inputs, own_outputs, own_inputs})) {
  if (!context.tuning.adapted.contains(name)) return;
  const Index rank = context.tuning.rank;
  const auto declare = [&](std::string_view suffix, Index count, Index rows, IndexRange own, Init init) {
    Parameter& factor =
        declare_experts(context, experts, name + std::string(suffix), count, {rows, rank, own, {0, rank}});
    if (context.shape.tensor > 1 && own.count == rows) factor.holders = Group::expert_stage;
    factor.init = init;
    return &factor;
  };
  a = declare(lora_a_suffix, 1, inputs, own_inputs, Adapter::first_values(inputs));
  b = declare(lora_b_suffix, parts, outputs, own_outputs, {});
}

RoutedExperts::RoutedExperts(const MoeSpec& spec, const ModelContext& context, const std::string& prefix)
    : spec_(spec),
      mesh_(context.mesh),
      capacity_(mesh_, spec.experts, spec.top_k, context.shape.own_rows()),
      adapter_scale_(context.tuning.scale),
      gate_up_(context, spec.experts, prefix + "gate_up_proj", 2, spec.width, context.spec.hidden,
               context.tensor_range(spec.width), {0, context.spec.hidden}),
      down_(context, spec.experts, prefix + "down_proj", 1, context.spec.hidden, spec.width,
            {0, context.spec.hidden}, context.tensor_range(spec.width)),
      experts_(choose_operation(context)) {}

/// Under expert parallelism, each received row has one expert.
Experts& RoutedExperts::choose_operation(const ModelContext& context) const {
  const Index ranks = mesh_.size(Group::expert);
  const bool frozen = context.is_frozen(gate_up_.base) && context.is_frozen(down_.base);
  Experts& experts = context.operations.experts(
      {.type = context.type,
       .experts = spec_.experts / ranks,
       .top_k = ranks > 1 ? 1 : spec_.top_k,
       .hidden = context.spec.hidden,
       .width = context.tensor_range(spec_.width).count,
       .rows = ranks > 1 ? ranks * capacity_.rows : context.shape.own_rows(),
       .rank = gate_up_.a != nullptr || down_.a != nullptr ? context.tuning.rank : 0,
       .frozen = frozen});
  if (frozen && experts.runs_in_fp8()) {
    context.hold_in_fp8(gate_up_.base);
    context.hold_in_fp8(down_.base);
  }
  return experts;
}

RoutedExperts::Buffers RoutedExperts::lay_out(Arenas& arenas, const Matrix& x, const Choices& choices) const {
  const bool spread = mesh_.size(Group::expert) > 1;
  Buffers b{{.dispatch = lay_out_dispatch(arenas.saved, x.rows, spec_.experts, spec_.top_k,
                                          spread ? 1 : experts_.slot_alignment()),
             .x = x,
             .gate_up = gate_up_.base.value(),
             .down = down_.base.value(),
             .workspace = arenas.workspace(experts_),
             .adapters = {gate_up_.values(), down_.values()},
             .adapter_scale = adapter_scale_,
             .gate_up_codes = gate_up_.base.codes,
             .down_codes = down_.base.codes}};
  b.d_weights = arenas.scratch.take<float>(b.args.dispatch.slots);
  if (spread) b.exchange.emplace(mesh_, capacity_, experts_, b.args, choices, arenas.saved, arenas.scratch);
  return b;
}

void RoutedExperts::forward(const Microbatch& mb, const Buffers& b, const Matrix& out) const {
  const PartScope part(Part::experts, {b.args.x, gate_up_.base.value(), down_.base.value(), out, out});
  if (b.exchange) return b.exchange->forward(out, mb.overflow);
  ExpertsArgs args = b.args;
  args.out = out;
  experts_.forward(args);
}

void RoutedExperts::backward(const Microbatch& mb, const Buffers& b, const Matrix& d_out,
                             const Matrix& dx) const {
  const PartScope part(Part::experts, {b.args.x, d_out, dx, gate_up_.base.value(), down_.base.value(),
                                       gate_up_.base.grad, down_.base.grad});
  const ExpertsGrads grads{d_out,
                           dx,
                           b.d_weights,
                           gate_up_.base.grad,
                           down_.base.grad,
                           mb.accumulate,
                           {gate_up_.grads(), down_.grads()}};
  b.exchange ? b.exchange->backward(grads, mb.overflow == nullptr) : experts_.backward(b.args, grads);
}

}  // namespace sheaf
