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

/// Likewise for a bias, of whose `size` outputs in each part this tensor rank has its share.
const Parameter* declare_bias(const ModelContext& context, Index count, const std::string& name, Index parts,
                              Index size) {
  const IndexRange own = context.mesh.own_range(count, Group::expert);
  Parameter& bias = context.parameters.vector(Group::expert_replicas, {});
  for (Index part = own.first * parts; part < own.end() * parts; ++part)
    bias.add_values(name, {count, parts * size}, context.tensor_range(size).times(1, part * size));
  return &bias;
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
      adapter_scale_(context.tuning.scale),
      gate_up_(context, spec.experts, prefix + "gate_up_proj", 2, spec.width, context.spec.hidden,
               context.tensor_range(spec.width), {0, context.spec.hidden}),
      down_(context, spec.experts, prefix + "down_proj", 1, context.spec.hidden, spec.width,
            {0, context.spec.hidden}, context.tensor_range(spec.width)),
      experts_(choose_operation(context)),
      biased_(context.tensor_range(context.spec.hidden)) {
  if (!spec.biases) return;
  gate_up_bias_ = declare_bias(context, spec.experts, prefix + "gate_up_proj_bias", 2, spec.width);
  down_bias_ = declare_bias(context, spec.experts, prefix + "down_proj_bias", 1, context.spec.hidden);
}

ExpertBiases RoutedExperts::biases(float* (Parameter::*field)() const) const {
  if (!spec_.biases) return {};
  const Index experts = spec_.experts / mesh_.size(Group::expert);
  const auto by_expert = [&](const Parameter* bias) {
    return Matrix{(bias->*field)(), DType::f32, experts, bias->cols / experts, bias->cols / experts};
  };
  return {by_expert(gate_up_bias_), by_expert(down_bias_)};
}

Experts& RoutedExperts::choose_operation(const ModelContext& context) {
  const ExpertsShape whole{.type = context.type,
                           .experts = spec_.experts,
                           .top_k = spec_.top_k,
                           .hidden = context.spec.hidden,
                           .width = context.tensor_range(spec_.width).count,
                           .rows = context.shape.own_rows(),
                           .rank = gate_up_.a != nullptr || down_.a != nullptr ? context.tuning.rank : 0,
                           .frozen = context.is_frozen(gate_up_.base) && context.is_frozen(down_.base),
                           .biases = spec_.biases,
                           .clamped = spec_.clamped};
  if (mesh_.size(Group::expert) > 1) capacity_.emplace(mesh_, whole, context.shape.is_static);
  Experts& experts = context.operations.experts(capacity_ ? capacity_->arrivals : whole);
  if (whole.frozen && experts.runs_in_fp8()) {
    context.hold_in_fp8(gate_up_.base);
    context.hold_in_fp8(down_.base);
  }
  return experts;
}

RoutedExperts::Buffers RoutedExperts::lay_out(const Microbatch& mb, Arenas& arenas, const Matrix& x,
                                              const Choices& choices) const {
  Buffers b{{.x = x,
             .gate_up = gate_up_.base.value(),
             .down = down_.base.value(),
             .adapters = {gate_up_.values(), down_.values()},
             .adapter_scale = adapter_scale_,
             .gate_up_codes = gate_up_.base.codes,
             .down_codes = down_.base.codes,
             .biases = biases(&Parameter::floats),
             .first_biased = biased_.first}};
  if (capacity_) {
    b.exchange.emplace(mesh_, *capacity_, experts_,
                       ExpertExchange::Call{mb.table(), choices, b.args, mb.expert_rounds, mb.overflow},
                       arenas.saved, arenas.scratch, arenas.expert_slots.get(), arenas.routed_layers++);
  } else {
    b.args.dispatch =
        lay_out_dispatch(arenas.saved, x.rows, spec_.experts, spec_.top_k, experts_.slot_alignment());
    b.args.workspace = arenas.workspace(experts_);
  }
  b.d_weights = arenas.scratch.take<float>(capacity_ ? x.rows * spec_.top_k : b.args.dispatch.slots);
  return b;
}

void RoutedExperts::forward(const Buffers& b, const Matrix& out,
                            const std::function<void()>& meanwhile) const {
  if (b.exchange) return b.exchange->forward(out, meanwhile);
  const PartScope part(Part::experts, {b.args.x, gate_up_.base.value(), down_.base.value(), out, out});
  ExpertsArgs args = b.args;
  args.out = out;
  experts_.forward(args);
}

void RoutedExperts::backward(const Microbatch& mb, const Buffers& b, const Matrix& d_out, const Matrix& dx,
                             const std::function<void()>& meanwhile) const {
  const ExpertsGrads grads{.out = d_out,
                           .x = dx,
                           .prob = b.d_weights,
                           .gate_up = gate_up_.base.grad,
                           .down = down_.base.grad,
                           .accumulate = mb.accumulate,
                           .adapters = {gate_up_.grads(), down_.grads()},
                           .biases = biases(&Parameter::grad_floats)};
  if (b.exchange) return b.exchange->backward(grads, meanwhile);
  const PartScope part(Part::experts, {b.args.x, d_out, dx, gate_up_.base.value(), down_.base.value(),
                                       gate_up_.base.grad, down_.base.grad});
  experts_.backward(b.args, grads);
}

}  // namespace sheaf
