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
  Context gemm_context() const {
    Context context = context_;
    if (shape_.beside_messages && context.multiprocessors > 2 * message_multiprocessors)
      context.multiprocessors -= message_multiprocessors;
    return context;
  }

  void check_call(const ExpertsArgs& args) const {
    if (args.dispatch.alignment != slot_alignment() || args.x.rows > shape_.rows) {
      fail("cuda experts: expected at most {} rows in slots aligned to {}, but got {} rows aligned to {}",
           shape_.rows, slot_alignment(), args.x.rows, args.dispatch.alignment);
    }
  }
};

/// Grouped GEMMs that gather their rows as they load them, like ScatterMoE's (Tan et al., arXiv:2403.08245),
/// with SwiGLU and its derivative as epilogues. Three of the six can run in fp8: the forward one
/// with gate and up, and both input gradients.
class FusedExperts final : public CudaExperts {
 public:
  using CudaExperts::CudaExperts;

  void forward(const ExpertsArgs& args) override {
    require_aligned(args.out, "the experts' output");
    const Scratch scratch = prepare(args);
    const Schedule& schedule = scratch.schedule;
    activate(launch(schedule, 0), schedule, args.dispatch,
             {inputs(args.x, args.gate_up, scratch.gate_up), projections(args), scratch.activations});
    project_down(launch(schedule, 1), schedule, {scratch.activations, args.down}, scratch.results);
    combine(context_, args.dispatch, {.of_slots = scratch.results, .out = args.out, .add = args.add});
  }

  void backward(const ExpertsArgs& args, const ExpertsGrads& grads) override {
    require_aligned(grads.out, "the gradient of the experts' output");
    require_aligned(grads.x, "the gradient of the experts' input");
    const Scratch scratch = prepare(args);
    const Schedule& schedule = scratch.schedule;
    if (grads.parts == ExpertsGrads::Parts::weights) {
      weight_grads(args, grads, scratch);
      return;
    }
    activate_backward(launch(schedule, 0), schedule, args.dispatch,
                      {inputs(grads.out, args.down, scratch.down_dgrad), projections(args),
                       scratch.activations, scratch.projection_grads, scratch.prob_parts});
    if (plan_.fp8) mark_slots(context_, args.dispatch, scratch.marks);
    const SlotInputs back =
        inputs(scratch.projection_grads, args.gate_up, scratch.gate_up_dgrad, scratch.marks);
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
  /// Returns whether there were any.
  bool weight_grads(const ExpertsArgs& args, const ExpertsGrads& grads, const Scratch& scratch) const {
    const Schedule& schedule = scratch.schedule;
    if (grads.gate_up) {
      gate_up_wgrad(launch(schedule, 1), schedule, args.dispatch,
                    {args.x, scratch.projection_grads, grads.gate_up, grads.accumulate});
    }
    if (grads.down) {
      down_wgrad(launch(schedule, 2, static_cast<bool>(grads.gate_up)), schedule, args.dispatch,
                 {grads.out, scratch.activations, grads.down, grads.accumulate});
    }
    return grads.gate_up || grads.down;
  }

  Scratch prepare(const ExpertsArgs& args) const {
    check_call(args);
    require_aligned(args.x, "the experts' input");
    Arena arena(args.workspace.scratch);
    const Scratch scratch(arena, shape_, args.x.rows, plan_.fp8);
    build_schedule(context_, args.dispatch, scratch.schedule);
    return scratch;
  }

  /// In fp8, this starts the casts.
  SlotInputs inputs(const Matrix& input, const Matrix& weights, const Casts& casts,
                    const Matrix& marks = {}) const {
    if (!plan_.fp8) return {input, weights};
    fp8::quantize(context_, input, casts.input, static_cast<const float*>(marks.data));
    fp8::quantize(context_, weights, casts.weights);
    return {input, weights, casts.input.plain, casts.weights.either()};
  }

  Projections projections(const ExpertsArgs& args) const {
    return {pooled_bytes() > 0 ? args.pool.data : args.workspace.saved,
            static_cast<int>(round_up(shape_.width, Projections::block_cols)), args.pool.first};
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
