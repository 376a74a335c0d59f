#include "cuda/experts/plan.hpp"
#include "cuda/gemm/launch.hpp"
#include "cuda/operation.hpp"
#include "kernels/swiglu.hpp"

namespace sheaf::cuda {
namespace {

using namespace experts;

class CudaExperts : public CudaOperation<Experts, ExpertsShape> {
 public:
  using CudaOperation::CudaOperation;

  Index slot_alignment() const final { return cuda::experts::slot_alignment(plan_.path); }
  Index pooled_bytes() const final { return plan_.pooled_bytes; }

 protected:
  Context gemm_context() const { return context_for(context_, shape_); }

  void check_call(const ExpertsArgs& args) const {
    if (args.dispatch.alignment != slot_alignment() || args.x.rows > shape_.rows) {
      fail("cuda experts: expected at most {} rows in slots aligned to {}, but got {} rows aligned to {}",
           shape_.rows, slot_alignment(), args.x.rows, args.dispatch.alignment);
    }
  }
};

struct Call {
  const ExpertsArgs& args;
  Saved saved;
  Scratch scratch;
};

/// Grouped GEMMs that gather their rows as they load them, like ScatterMoE's (Tan et al., arXiv:2403.08245),
/// with SwiGLU, its derivative, the biases and the adapters' wide products as epilogues.
class FusedExperts final : public CudaExperts {
 public:
  using CudaExperts::CudaExperts;

  void forward(const ExpertsArgs& args) override {
    require_aligned(args.out, "the experts' output");
    const Call call = prepare(args);
    const Saved& saved = call.saved;
    const Scratch& scratch = call.scratch;
    const Schedule& schedule = scratch.schedule;
    const Wide x{args.x, Wide::Kind::rows};
    activate(launch(schedule, 0), schedule, args.dispatch,
             {inputs(call, x, args.gate_up, args.gate_up_codes, scratch.gate_up,
                     adapt(call, x, args.adapters.gate_up, saved.gate_up_reduced), {args.biases.gate_up}),
              saved.projections, scratch.activations, shape_.clamped});
    const Wide active{scratch.activations, Wide::Kind::slots};
    const LowRank adapter = adapt(call, active, args.adapters.down, saved.down_reduced);
    if (!args.out) return;
    project_down(
        launch(schedule, 1), schedule,
        inputs(call, active, args.down, args.down_codes, scratch.down, adapter, down_bias(args, args.biases)),
        scratch.results);
    combine(context_, args.dispatch, {.of_slots = scratch.results, .out = args.out, .add = args.add});
  }

  void backward(const ExpertsArgs& args, const ExpertsGrads& grads) override {
    require_aligned(grads.out, "the gradient of the experts' output");
    require_aligned(grads.x, "the gradient of the experts' input");
    const Call call = prepare(args);
    const Saved& saved = call.saved;
    const Scratch& scratch = call.scratch;
    const Schedule& schedule = scratch.schedule;
    if (grads.parts == ExpertsGrads::Parts::weights) {
      weight_grads(args, grads, scratch);
      return;
    }
    const auto adapt_back = [&](const Wide& dy, const ExpertAdapter& adapter) {
      return adapt(call, dy, {adapter.b, adapter.a}, scratch.d_reduced);
    };
    const auto adapter_grads = [&](const Wide& x, const Matrix& reduced, const Wide& dy,
                                   const ExpertAdapter& out) {
      if (!out.a) return;
      factor_grad(context_, schedule, args.dispatch, x, scratch.d_reduced, out.a, grads.accumulate);
      factor_grad(context_, schedule, args.dispatch, dy, reduced, out.b, grads.accumulate);
    };
    const Wide d_out{grads.out, Wide::Kind::rows};
    activate_backward(launch(schedule, 0), schedule, args.dispatch,
                      {inputs(call, d_out, args.down, args.down_codes, scratch.down_dgrad,
                              adapt_back(d_out, args.adapters.down)),
                       saved.projections, scratch.activations, scratch.projection_grads, scratch.prob_parts,
                       shape_.clamped});
    if (shape_.biases) {
      bias_dots(context_, schedule, args.dispatch, d_out, down_bias(args, args.biases),
                scratch.prob_parts.row_range(scratch.prob_parts.rows - 1, 1));
    }
    adapter_grads({scratch.activations, Wide::Kind::slots}, saved.down_reduced, d_out, grads.adapters.down);
    const Wide d_gate_up{scratch.projection_grads, Wide::Kind::halves};
    const SlotInputs back = inputs(call, d_gate_up, args.gate_up, args.gate_up_codes, scratch.gate_up_dgrad,
                                   adapt_back(d_gate_up, args.adapters.gate_up));
    adapter_grads({args.x, Wide::Kind::rows}, saved.gate_up_reduced, d_gate_up, grads.adapters.gate_up);
    // The weight gradients' tiles are long and uneven, and the short ones of the last GEMM fill their gaps.
    // Whichever of the three comes first must wait for the kernels above.
    const bool follows = grads.parts == ExpertsGrads::Parts::both && weight_grads(args, grads, scratch);
    gate_up_dgrad(launch(schedule, 3, follows), schedule, back, scratch.results);
    combine(context_, args.dispatch,
            {.of_slots = scratch.results,
             .out = grads.x,
             .prob_parts = scratch.prob_parts,
             .prob_grad = grads.prob});
  }

 private:
  /// The activations already have the routing weight, so this bias needs it too.
  static Bias down_bias(const ExpertsArgs& args, const ExpertBiases& biases) {
    return {biases.down, args.first_biased, args.dispatch.prob};
  }

  /// Returns whether there were any GEMMs.
  bool weight_grads(const ExpertsArgs& args, const ExpertsGrads& grads, const Scratch& scratch) const {
    const Schedule& schedule = scratch.schedule;
    bias_grad(context_, schedule, args.dispatch, {scratch.projection_grads, Wide::Kind::halves},
              {grads.biases.gate_up}, grads.accumulate);
    bias_grad(context_, schedule, args.dispatch, {grads.out, Wide::Kind::rows}, down_bias(args, grads.biases),
              grads.accumulate);
    if (grads.gate_up && plan_.fp8) cast(args, scratch, {args.x, Wide::Kind::rows}, scratch.gate_up_wgrad);
    if (grads.down && plan_.fp8)
      cast(args, scratch, {scratch.activations, Wide::Kind::slots}, scratch.down_wgrad);
    if (grads.gate_up) {
      gate_up_wgrad(launch(schedule, 1), schedule, args.dispatch,
                    {args.x, scratch.projection_grads, grads.gate_up, grads.accumulate,
                     scratch.gate_up_wgrad.plain, scratch.gate_up_dgrad.input.transposed});
    }
    if (grads.down) {
      down_wgrad(launch(schedule, 2, static_cast<bool>(grads.gate_up)), schedule, args.dispatch,
                 {grads.out, scratch.activations, grads.down, grads.accumulate,
                  scratch.down_dgrad.input.plain, scratch.down_wgrad.transposed});
    }
    return grads.gate_up || grads.down;
  }

  Call prepare(const ExpertsArgs& args) const {
    check_call(args);
    require_aligned(args.x, "the experts' input");
    Arena saved(args.workspace.saved);
    Arena scratch(args.workspace.scratch);
    Call call{args, {saved, shape_}, {scratch, shape_, args.x.rows, plan_.fp8}};
    if (pooled_bytes() > 0)
      call.saved.projections = {args.pool.data, call.saved.projections.cols, args.pool.first};
    build_schedule(context_, args.dispatch, call.scratch.schedule);
    return call;
  }

  /// Starts the first of an adapter's two GEMMs, and returns the second.
  LowRank adapt(const Call& call, const Wide& input, const ExpertAdapter& adapter, const Matrix& thin) const {
    if (adapter.a)
      reduce(context_, call.scratch.schedule, call.args.dispatch, input, adapter.a, call.args.adapter_scale,
             thin);
    return {thin, adapter.b};
  }

  void cast(const ExpertsArgs& args, const Scratch& scratch, const Wide& from, const fp8::Copies& to) const {
    const fp8::FilledRows owned{args.dispatch.first_slot + args.dispatch.experts,
                                static_cast<int>(scratch.activations.rows)};
    fp8::quantize(context_, from.values, to, nullptr,
                  from.kind == Wide::Kind::rows ? fp8::FilledRows() : owned);
  }

  /// Starts the casts of a GEMM that runs in fp8.
  SlotInputs inputs(const Call& call, const Wide& input, const Matrix& weights, void* codes,
                    const Casts& casts, const LowRank& adapter, const Bias& bias = {}) const {
    if (!casts.input.plain) return {input.values, weights, {}, {}, adapter, bias};
    cast(call.args, call.scratch, input, casts.input);
    fp8::Codes right = casts.weights.either();
    if (!shape_.frozen) {
      fp8::quantize(context_, weights, casts.weights);
    } else {
      right = right ? fp8::transpose(context_, fp8::held(weights, codes), right) : fp8::held(weights, codes);
    }
    return {input.values, weights, casts.input.plain, right, adapter, bias};
  }

  gemm::Launch launch(const Schedule& schedule, int counter, bool independent = false) const {
    return {gemm_context(), schedule.totals->counters + counter, independent};
  }
};

/// CUTLASS's grouped GEMMs in bf16, with the gather, SwiGLU and the sums in kernels between them. SwiGLU also
/// runs over the slots that no expert owns. What it writes there is never read.
class GroupedExperts final : public CudaExperts {
 public:
  using CudaExperts::CudaExperts;

  void forward(const ExpertsArgs& args) override {
    require_aligned(args.out, "the experts' output");
    const GroupedBuffers b = bind(args);
    gather_slots(context_, args.dispatch, args.x, b.wide);
    multiply(args, b, linear(b.wide, args.gate_up, b.projections));
    if (!args.out) return;
    swiglu(device_, {b.projections, args.dispatch.prob}, b.narrow);
    multiply(args, b, linear(b.narrow, args.down, b.wide));
    combine(context_, args.dispatch, {.of_slots = b.wide, .out = args.out, .add = args.add});
  }

  void backward(const ExpertsArgs& args, const ExpertsGrads& grads) override {
    require_aligned(grads.x, "the gradient of the experts' input");
    if (grads.parts == ExpertsGrads::Parts::weights) return;  // the first part has done it all
    const GroupedBuffers b = bind(args);
    const SwigluArgs activation{b.projections, args.dispatch.prob};
    gather_slots(context_, args.dispatch, grads.out, b.wide);
    if (grads.down) {
      swiglu(device_, activation, b.narrow);
      multiply(args, b, linear_wgrad(b.wide, b.narrow, grads.down, grads.accumulate));
    }
    multiply(args, b, linear_dgrad(b.wide, args.down, b.narrow));
    swiglu_backward(device_, activation, {b.narrow, b.projection_grads, grads.prob});

    if (grads.gate_up) {
      gather_slots(context_, args.dispatch, args.x, b.wide);
      multiply(args, b, linear_wgrad(b.projection_grads, b.wide, grads.gate_up, grads.accumulate));
    }
    multiply(args, b, linear_dgrad(b.projection_grads, args.gate_up, b.wide));
    combine(context_, args.dispatch, {.of_slots = b.wide, .out = grads.x});
  }

 private:
  GroupedBuffers bind(const ExpertsArgs& args) const {
    check_call(args);
    Arena saved(args.workspace.saved);
    Arena scratch(args.workspace.scratch);
    return {saved, scratch, context_, shape_, std::min(args.dispatch.slots, slots_for(shape_, plan_.path))};
  }

  void multiply(const ExpertsArgs& args, const GroupedBuffers& buffers, const Gemm& product) const {
    multiply_grouped(gemm_context(), {product, args.dispatch.first_slot, shape_.experts, buffers.workspace});
  }
};

}  // namespace

std::unique_ptr<Experts> make_operation(Runtime& runtime, const ExpertsShape& shape, const Plan& plan) {
  if (plan.path == Path::library) return std::make_unique<GroupedExperts>(runtime, shape, plan);
  return std::make_unique<FusedExperts>(runtime, shape, plan);
}

}  // namespace sheaf::cuda
