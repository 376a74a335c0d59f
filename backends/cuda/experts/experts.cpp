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

/// The fp8 copies of one product's factors.
struct Casts {
  fp8::Copies input;
  fp8::Copies weights;
};

struct Scratch {
  Plan plan;
  Matrix activations;
  Matrix results;  ///< [slots, hidden], before each row's are summed
  Matrix projection_grads;
  Matrix share_parts;

  // In fp8 alone.
  Matrix marks;  ///< keep what lies past the last expert's slots out of a cast
  Casts gate_up;
  Casts down_back;
  Casts gate_up_back;

  Scratch(Arena& arena, const ExpertsShape& shape, Index rows, bool in_fp8) {
    const Index slots = slots_for(shape);
    const Index bands = slots / gemm::tile_rows + shape.experts;
    plan = {.experts = shape.experts,
            .totals = arena.take<Plan::Totals>(1),
            .bands = {arena.take<SlotRange>(bands), arena.take<SlotRange>(bands)},
            .by_load = arena.take<SlotRange>(shape.experts)};
    // Rows start on cache lines.
    const auto expert_wide = [&](Index count) {
      return arena.matrix(DType::bf16, count, round_up(shape.width, gemm::panel)).col_range(0, shape.width);
    };
    activations = expert_wide(slots);
    projection_grads = expert_wide(2 * slots);
    results = arena.matrix(DType::bf16, slots, shape.hidden);
    share_parts = arena.matrix(DType::f32, ceil_div(shape.width, gemm::tile_cols), slots);
    if (in_fp8) lay_out_casts(arena, shape, rows);
  }

 private:
  /// Each product has ended before the next one's casts start, so they share their memory.
  void lay_out_casts(Arena& arena, const ExpertsShape& shape, Index rows) {
    using fp8::Format;
    marks = arena.matrix(DType::f32, 2, activations.rows);
    const Index start = arena.used();
    const auto input = [&](Format format, Index count, Index cols) {
      arena.rewind(start);
      return fp8::Copies::lay_out(format, count, cols, &arena, nullptr);
    };
    const Index gate_up_rows = 2 * shape.experts * shape.width;
    gate_up = {input(Format::e4m3, rows, shape.hidden),
               fp8::Copies::lay_out(Format::e4m3, gate_up_rows, shape.hidden, &arena, nullptr)};
    down_back = {
        input(Format::e5m2, rows, shape.hidden),
        fp8::Copies::lay_out(Format::e4m3, shape.experts * shape.hidden, shape.width, nullptr, &arena)};
    gate_up_back = {input(Format::e5m2, projection_grads.rows, shape.width),
                    fp8::Copies::lay_out(Format::e4m3, gate_up_rows, shape.hidden, nullptr, &arena)};
  }
};

/// Whether the products save clearly more time in fp8 than the casts take. The terms are the shares of the
/// saving that go to the casts of the weights, of the rows and of the projections' gradients.
bool gains_from_fp8(const ExpertsShape& shape) {
  const auto share = [](double cost, Index uses) { return cost / static_cast<double>(uses); };
  return shape.hidden % 16 == 0 && shape.width % 16 == 0 &&
         share(1000 * static_cast<double>(shape.experts), shape.rows * shape.top_k) +
                 share(400, shape.top_k * shape.width) + share(400, shape.hidden) <
             0.75;
}

class CudaExperts final : public Experts {
 public:
  CudaExperts(const Context& context, const ExpertsShape& shape, const ExpertsOptions& options)
      : context_(context), shape_(shape), options_(options) {}

  std::string name() const override {
    return fmt::format("cuda (fused grouped products, {}{})", gemm::name_of(options_.instruction),
                       options_.fp8 ? ", three of six in fp8" : "");
  }

  bool runs_in_fp8() const override { return options_.fp8; }

  Index saved_bytes() const override { return Projections::bytes(slots_for(shape_), shape_.width); }

  Index scratch_bytes() const override {
    Arena arena;
    const Scratch scratch(arena, shape_, shape_.rows, options_.fp8);
    return arena.peak();
  }

  Index slot_alignment() const override { return gemm::panel; }

  void forward(const ExpertsArgs& args) override {
    gemm::require_aligned(args.out, "the experts' output");
    const Scratch scratch = prepare(args);
    const Plan& plan = scratch.plan;
    activate(launch(plan, 0), plan, args.dispatch,
             {factors(args.x, args.gate_up, scratch.gate_up), projections(args), scratch.activations});
    project_down(launch(plan, 1), plan, {scratch.activations, args.down}, scratch.results);
    combine(context_, args.dispatch, {.of_slots = scratch.results, .out = args.out, .add = true});
  }

  void backward(const ExpertsArgs& args, const ExpertsGrads& grads) override {
    gemm::require_aligned(grads.out, "the gradient of the experts' output");
    gemm::require_aligned(grads.x, "the gradient of the experts' input");
    const Scratch scratch = prepare(args);
    const Plan& plan = scratch.plan;
    activate_backward(launch(plan, 0), plan, args.dispatch,
                      {factors(grads.out, args.down, scratch.down_back), projections(args),
                       scratch.activations, scratch.projection_grads, scratch.share_parts});
    if (options_.fp8) mark_slots(context_, args.dispatch, scratch.marks);
    const SlotFactors back =
        factors(scratch.projection_grads, args.gate_up, scratch.gate_up_back, scratch.marks);
    // The weights' tiles are long and uneven. The short ones of the last product fill the gaps that they
    // leave.
    gate_up_grad(launch(plan, 1), plan, args.dispatch,
                 {args.x, scratch.projection_grads, grads.gate_up, grads.accumulate});
    down_grad(launch(plan, 2, true), plan, args.dispatch,
              {grads.out, scratch.activations, grads.down, grads.accumulate});
    project_back(launch(plan, 3, true), plan, back, scratch.results);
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
    const Scratch scratch(arena, shape_, args.x.rows, options_.fp8);
    make_plan(context_, args.dispatch, scratch.plan);
    return scratch;
  }

  /// In fp8, this starts the casts.
  SlotFactors factors(const Matrix& input, const Matrix& weights, const Casts& casts,
                      const Matrix& marks = {}) const {
    if (!options_.fp8) return {input, weights};
    fp8::quantize(context_, input, casts.input, static_cast<const float*>(marks.data));
    fp8::quantize(context_, weights, casts.weights);
    return {input, weights, casts.input.plain, casts.weights.either()};
  }

  Projections projections(const ExpertsArgs& args) const {
    return {args.workspace.saved, static_cast<int>(round_up(shape_.width, Projections::block_cols))};
  }

  gemm::Launch launch(const Plan& plan, int product, bool independent = false) const {
    return {context_, options_.instruction, plan.totals->counters + product, independent};
  }

  Context context_;
  ExpertsShape shape_;
  ExpertsOptions options_;
};

}  // namespace

Offer<Experts> make_experts(const Context& context, const ExpertsShape& shape,
                            const ExpertsOptions& options) {
  if (const char* obstacle = gemm::obstacle(context, shape.type, options.instruction))
    return {nullptr, obstacle};
  const Index unit = options.fp8 ? 16 : 8;
  if (shape.hidden % unit != 0 || shape.width % unit != 0) {
    return {nullptr, fmt::format("the hidden size {} and the experts' width {} must be multiples of {}",
                                 shape.hidden, shape.width, unit)};
  }
  if (slots_for(shape) > std::numeric_limits<std::int32_t>::max()) {
    return {nullptr, fmt::format("{} slots are more than 32 bits can count", slots_for(shape))};
  }
  return {std::make_unique<CudaExperts>(context, shape, options), {}};
}

Offer<Experts> make_experts(const Context& context, const ExpertsShape& shape) {
  return make_experts(context, shape, {gemm::best_instruction(context), shape.fp8 && gains_from_fp8(shape)});
}

}  // namespace sheaf::cuda
