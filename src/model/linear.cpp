#include "model/linear.hpp"

#include "kernels/linear_input.hpp"

namespace sheaf {
namespace {

using Step = LinearInput::Step;

bool trains_in_part(const Parameter* parameter, const Tuning& tuning) {
  const auto trains = [&](const NamedTensor& tensor) { return tuning.trains(tensor.name); };
  return parameter != nullptr && std::ranges::any_of(parameter->tensors, trains) &&
         !std::ranges::all_of(parameter->tensors, trains);
}

std::vector<OutputRun> runs_for(const ModelContext& context, Parameter& weight, Parameter* bias) {
  weight.is_linear = true;
  if (!trains_in_part(&weight, context.tuning) && !trains_in_part(bias, context.tuning))
    return {{{0, weight.rows}, &weight, 0, bias}};
  const std::deque<NamedTensor> tensors = weight.tensors;
  const std::vector<Parameter*> weights = context.parameters.unfuse(weight);
  const auto biases =
      bias != nullptr ? context.parameters.unfuse(*bias) : std::vector<Parameter*>(weights.size());
  std::vector<OutputRun> runs;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    for (const OutputRun& run : runs_of(tensors[i], *weights[i])) runs.emplace_back(run).bias = biases[i];
  }
  return runs;
}

}  // namespace

Linear::Linear(const ModelContext& context, Parameter& weight, Parameter* bias, Fp8 fp8)
    : backend_(context.backend),
      outputs_(weight.rows),
      has_bias_(bias != nullptr),
      joins_stream_(outputs_ == context.spec.hidden),
      adapter_(Adapter::of(context, weight)),
      runs_(runs_for(context, weight, bias)),
      is_frozen_(runs_.size() == 1 && context.is_frozen(weight)) {
  if (weight.group == ParameterGroup::decoder) {
    fp8_ = context.operations.fp8_linear({inputs(), outputs(), context.shape.own_rows(), is_frozen_},
                                         fp8 == Fp8::allowed && runs_.size() == 1);
  }
  if (fp8_ != nullptr && is_frozen_) context.hold_in_fp8(weight);
}

Linear::Buffers Linear::lay_out(const Microbatch& mb, Arenas& arenas, const LinearInput& input) const {
  const Index rows = input.x.rows;
  Buffers b{.input = input, .used = mb.table()};
  if (fp8_ != nullptr) b.fp8 = arenas.workspace(*fp8_);
  if (fp8_ == nullptr || adapter_) {
    Arena& arena = is_frozen_ && !adapter_ ? arenas.scratch : arenas.saved;
    b.x.value = input.step == Step::none ? input.x : arena.matrix(input.x.type, rows, inputs());
  }
  if (has_bias_)
    b.work = arenas.scratch.take<float>(
        std::max(fp8_ != nullptr ? 0 : rows * outputs(), bias_partials(rows, outputs())));
  if (adapter_) b.adapter = adapter_->lay_out(arenas, input.x.type, rows);
  if (adapter_ && joins_stream_) b.branch = arenas.scratch.matrix(input.x.type, rows, outputs());
  return b;
}

Linear::Buffers Linear::lay_out(Arenas& arenas, const Rounded& x, float* work, Index used) const {
  return {.x = x,
          .work = work,
          .used = used,
          .adapter = adapter_ ? adapter_->lay_out(arenas, x.value.type, x.value.rows) : Adapter::Buffers{}};
}

void Linear::run_prologue(const Buffers& b) const {
  const LinearInput& in = b.input;
  if (in.step == Step::none || !b.x.value) return;
  const PartScope part(in.step == Step::rms_norm ? Part::norms : Part::gates, {in.x, in.gate, b.x.value});
  run_step(backend_.device(), in, b.x.value);
}

Index Linear::bytes(Matrix (OutputRun::*matrix)() const) const {
  Index total = 0;
  for (const OutputRun& run : runs_) {
    if (const Matrix part = (run.*matrix)()) total += part.rows * part.cols * size_of(part.type);
  }
  return total;
}

LinearArgs Linear::fp8_args(const Buffers& b) const {
  return {b.x.value ? LinearInput{b.x.value} : b.input, runs_.front().value(), b.fp8,
          runs_.front().weight->codes};
}

void Linear::multiply(const Buffers& b, const Matrix& x, const Matrix& y, const Matrix& addend) const {
  if (fp8_ != nullptr) return fp8_->forward(fp8_args(b), y, addend);
  for (const OutputRun& run : runs_) backend_.multiply(linear(x, run.value(), run.of(y), run.of(addend)));
}

void Linear::multiply_adapted(const Buffers& b, Gemm thin, const Matrix& y, const Matrix& addend) const {
  const Matrix& x = b.x.value;
  if (!adapter_) return multiply(b, x, y, addend);
  thin.out = addend ? b.branch : y;
  // The adapter goes first. Added to a sum that is already rounded, a small change would round away.
  backend_.multiply(thin);
  multiply(b, x, thin.out, thin.out);
  if (addend) add_scaled(backend_.device(), 1, thin.out, addend, y);
}

Matrix Linear::multiply_to_fp32(const Buffers& b, const Gemm& thin) const {
  const Matrix sums{b.work, DType::f32, b.x.value.rows, outputs(), outputs()};
  multiply_adapted(b, thin, sums, {});
  if (b.x.rest) multiply(b, b.x.rest, sums, sums);
  return sums;
}

Epilogue Linear::start_forward(const Buffers& b, const Activation& activation) const {
  return {adapter_ ? adapter_->forward(b.adapter, b.x.value) : Gemm{},
          has_bias_ ? runs_.front().bias->floats() : nullptr, b.used, activation};
}

bool Linear::fuses(const Gemm& gemm, const Epilogue& epilogue) const {
  return fp8_ == nullptr && runs_.size() == 1 && backend_.multiply_fused(gemm, epilogue);
}

bool Linear::forward(const Buffers& b, const Matrix& y, const Matrix& addend,
                     const Activation& activation) const {
  if (!y && is_frozen_ && !adapter_) return false;
  run_prologue(b);
  const LinearInput read = b.x.value ? LinearInput{b.x.value} : b.input;
  const PartScope part(Part::products, {read.x, read.gate, y, addend}, bytes(&OutputRun::value));
  const Epilogue epilogue = start_forward(b, activation);
  const auto add_biases = [&](const Matrix& sums, const Matrix& rest) {
    for (const OutputRun& run : runs_) {
      add_bias(backend_.device(), run.of(sums), run.bias->floats() + run.first_row, run.of(rest),
               epilogue.used, run.of(y));
    }
  };
  if (!y) {
    if (fp8_ != nullptr && !is_frozen_) fp8_->forward(fp8_args(b), y, {});
  } else if (!b.x.rest && fuses(linear(b.x.value, runs_.front().value(), y, addend), epilogue)) {
    return activation.kind != Activation::Kind::none;
  } else if (has_bias_ && fp8_ == nullptr) {
    add_biases(multiply_to_fp32(b, epilogue.thin), addend);
  } else {
    multiply_adapted(b, epilogue.thin, y, addend);
    if (has_bias_) add_biases(y, {});
  }
  return false;
}

void Linear::forward_gelu(const Buffers& b, Gelu kind, const Matrix& y, const Rounded& activation) const {
  const Epilogue epilogue = start_forward(b, {Activation::Kind::tanh_gelu, activation.value});
  if (kind == Gelu::tanh && !b.x.rest && fuses(linear(b.x.value, runs_.front().value(), y), epilogue)) return;
  add_bias_gelu(backend_.device(), kind, multiply_to_fp32(b, epilogue.thin), epilogue.bias,
                epilogue.used.count, y, activation);
}

bool Linear::backward(const Buffers& b, bool accumulate, const Matrix& dy, const Matrix& dx,
                      const Matrix& addend, const Activation& activation) const {
  const PartScope part(Part::products, {dy, b.x.value, dy, dx, addend},
                       bytes(&OutputRun::value) + (accumulate ? 2 : 1) * bytes(&OutputRun::grad));
  const Gemm thin = adapter_ ? adapter_->backward(b.adapter, accumulate, b.x.value, dy, dx, addend) : Gemm{};
  const bool fused = dx && fuses(linear_dgrad(dy, runs_.front().value(), dx, addend),
                                 {.thin = thin, .activation = activation});
  const bool activated = fused && activation.kind != Activation::Kind::none;
  if (adapter_) {
    if (!dx || fused) return activated;
    backend_.multiply(thin);
  }
  for (Matrix so_far = adapter_ ? dx : addend; const OutputRun& run : runs_) {
    if (has_bias_ && run.bias->grad)
      bias_gradient(backend_.device(), run.of(dy), b.work, run.bias->grad_floats() + run.first_row,
                    accumulate);
    if (fp8_ != nullptr) {
      fp8_->backward(fp8_args(b), {dy, dx, so_far, run.grad(), accumulate});
      break;
    }
    if (run.grad()) backend_.multiply(linear_wgrad(run.of(dy), b.x.value, run.grad(), accumulate));
    if (dx && !fused) backend_.multiply(linear_dgrad(run.of(dy), run.value(), dx, so_far));
    so_far = dx;
  }
  return activated;
}

std::function<void()> Linear::backward_deferring(bool defers, const Buffers& b, bool accumulate,
                                                 const Matrix& dy, const Matrix& dx) const {
  // An adapter's and fp8's two products share their operands.
  if (!defers || adapter_ || fp8_ != nullptr || runs_.size() > 1) {
    backward(b, accumulate, dy, dx);
    return [] {};
  }
  const PartScope part(Part::products, {dy, dx});
  backend_.multiply(linear_dgrad(dy, runs_.front().value(), dx, {}));
  return [=, this] { backward(b, accumulate, dy, {}); };
}

void Linear::gate_backward(const Buffers& b, const Matrix& dx, const Matrix& d_gate,
                           float* d_row_scales) const {
  const LinearInput& in = b.input;
  const PartScope part(Part::gates, {in.x, in.gate, dx, dx, d_gate});
  if (in.step == Step::sigmoid_gate)
    return sigmoid_gate_backward(backend_.device(), in.x, in.gate, dx, d_gate);
  swiglu_backward(backend_.device(), swiglu_args(in), {dx, d_gate, d_row_scales});
}

Parameter& declare_row_parallel(const ModelContext& context, const std::string& name, Index all_inputs,
                                IndexRange inputs) {
  const Index hidden = context.spec.hidden;
  return context.parameters.matrix().add_rows(name + ".weight", {hidden, all_inputs}, {0, hidden}, inputs);
}

}  // namespace sheaf
