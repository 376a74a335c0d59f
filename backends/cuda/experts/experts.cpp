#include "cuda/experts/experts.hpp"

#include <limits>

#include "core/error.hpp"
#include "cuda/experts/kernels.hpp"

namespace sheaf::cuda {
namespace {

using namespace experts;

Index slots_for(const ExpertsShape& shape) {
  return Dispatch::capacity(shape.rows, shape.top_k, shape.experts, gemm::panel);
}

struct Scratch {
  Plan plan;
  Matrix activations;
  Matrix results;  ///< [slots, hidden], before each row's are summed
  Matrix projection_grads;
  Matrix share_parts;

  Scratch(Arena& arena, const ExpertsShape& shape) {
    const Index slots = slots_for(shape);
    const Index bands = slots / gemm::tile_rows + shape.experts;
    plan = {.experts = shape.experts,
            .totals = arena.take<Plan::Totals>(1),
            .bands = {arena.take<SlotRange>(bands), arena.take<SlotRange>(bands)},
            .by_load = arena.take<SlotRange>(shape.experts)};
    activations = arena.matrix(DType::bf16, slots, shape.width);
    results = arena.matrix(DType::bf16, slots, shape.hidden);
    projection_grads = arena.matrix(DType::bf16, 2 * slots, shape.width);
    share_parts = arena.matrix(DType::f32, ceil_div(shape.width, gemm::tile_cols), slots);
  }
};

class CudaExperts final : public Experts {
 public:
  CudaExperts(const Context& context, const ExpertsShape& shape, gemm::Instruction instruction)
      : context_(context), shape_(shape), instruction_(instruction) {}

  std::string name() const override {
    return fmt::format("cuda (fused grouped products, {})", gemm::name_of(instruction_));
  }

  Index saved_bytes() const override { return Projections::bytes(slots_for(shape_), shape_.width); }

  Index scratch_bytes() const override {
    Arena arena;
    const Scratch scratch(arena, shape_);
    return arena.peak();
  }

  Index slot_alignment() const override { return gemm::panel; }

  void forward(const ExpertsArgs& args) override {
    gemm::require_aligned(args.out, "the experts' output");
    const Scratch scratch = prepare(args);
    const Plan& plan = scratch.plan;
    activate(launch(plan, 0), plan, args.dispatch,
             {args.x, args.gate_up, projections(args), scratch.activations});
    project_down(launch(plan, 1), plan, scratch.activations, args.down, scratch.results);
    combine(context_, args.dispatch, {.of_slots = scratch.results, .out = args.out, .add = true});
  }

  void backward(const ExpertsArgs& args, const ExpertsGrads& grads) override {
    gemm::require_aligned(grads.out, "the gradient of the experts' output");
    gemm::require_aligned(grads.x, "the gradient of the experts' input");
    const Scratch scratch = prepare(args);
    const Plan& plan = scratch.plan;
    activate_backward(launch(plan, 0), plan, args.dispatch,
                      {grads.out, args.down, projections(args), scratch.activations, scratch.projection_grads,
                       scratch.share_parts});
    // The weights' tiles are long and uneven. The short ones of the last product fill the gaps that they
    // leave.
    gate_up_grad(launch(plan, 1), plan, args.dispatch,
                 {args.x, scratch.projection_grads, grads.gate_up, grads.accumulate});
    down_grad(launch(plan, 2, true), plan, args.dispatch,
              {grads.out, scratch.activations, grads.down, grads.accumulate});
    project_back(launch(plan, 3, true), plan, scratch.projection_grads, args.gate_up, scratch.results);
    combine(context_, args.dispatch,
            {.of_slots = scratch.results,
             .out = grads.x,
             .share_parts = scratch.share_parts,
             .share_grad = grads.share});
  }

 private:
  Scratch prepare(const ExpertsArgs& args) const {
    if (args.dispatch.alignment != slot_alignment() || args.x.rows > shape_.rows) {
      fail("cuda experts: expected at most {} rows in slots aligned to {}, but got {} rows aligned to {}",
           shape_.rows, slot_alignment(), args.x.rows, args.dispatch.alignment);
    }
    gemm::require_aligned(args.x, "the experts' input");
    Arena arena(args.workspace.scratch);
    const Scratch scratch(arena, shape_);
    make_plan(context_, args.dispatch, scratch.plan);
    return scratch;
  }

  Projections projections(const ExpertsArgs& args) const {
    return {args.workspace.saved, static_cast<int>(round_up(shape_.width, Projections::block_cols))};
  }

  gemm::Launch launch(const Plan& plan, int product, bool independent = false) const {
    return {context_, instruction_, plan.totals->counters + product, independent};
  }

  Context context_;
  ExpertsShape shape_;
  gemm::Instruction instruction_;
};

}  // namespace

Offer<Experts> make_experts(const Context& context, const ExpertsShape& shape,
                            gemm::Instruction instruction) {
  if (const char* obstacle = gemm::obstacle(context, shape.type, instruction)) return {nullptr, obstacle};
  if (shape.hidden % 8 != 0 || shape.width % 8 != 0) {
    return {nullptr, fmt::format("the hidden size {} and the experts' width {} must be multiples of 8",
                                 shape.hidden, shape.width)};
  }
  if (slots_for(shape) > std::numeric_limits<std::int32_t>::max()) {
    return {nullptr, fmt::format("{} slots are more than 32 bits can count", slots_for(shape))};
  }
  return {std::make_unique<CudaExperts>(context, shape, instruction), {}};
}

Offer<Experts> make_experts(const Context& context, const ExpertsShape& shape) {
  return make_experts(context, shape, gemm::best_instruction(context));
}

}  // namespace sheaf::cuda
