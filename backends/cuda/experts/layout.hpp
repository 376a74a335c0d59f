#pragma once

#include <limits>

#include "core/error.hpp"
#include "cuda/experts/experts.hpp"
#include "cuda/experts/kernels.hpp"
#include "cuda/footprint.hpp"

namespace sheaf::cuda::experts {

inline Index slots_for(const ExpertsShape& shape) {
  return Dispatch::capacity(shape.rows, shape.top_k, shape.experts, gemm::panel);
}

inline void require_within(const ExpertsShape& shape, Index slot_alignment, const ExpertsArgs& args) {
  if (args.dispatch.alignment != slot_alignment || args.x.rows > shape.rows) {
    fail("cuda experts: expected at most {} rows in slots aligned to {}, but got {} rows aligned to {}",
         shape.rows, slot_alignment, args.x.rows, args.dispatch.alignment);
  }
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
inline bool gains_from_fp8(const ExpertsShape& shape) {
  const auto share = [](double cost, Index uses) { return cost / static_cast<double>(uses); };
  return shape.hidden % 16 == 0 && shape.width % 16 == 0 &&
         share(1000 * static_cast<double>(shape.experts), shape.rows * shape.top_k) +
                 share(400, shape.top_k * shape.width) + share(400, shape.hidden) <
             0.75;
}

inline Footprint footprint(const Context& context, const ExpertsShape& shape, const ExpertsOptions& options) {
  if (const char* obstacle = gemm::obstacle(context, shape.type, options.instruction)) return {obstacle};
  const Index unit = options.fp8 ? 16 : 8;
  if (shape.hidden % unit != 0 || shape.width % unit != 0) {
    return {fmt::format("the hidden size {} and the experts' width {} must be multiples of {}", shape.hidden,
                        shape.width, unit)};
  }
  if (slots_for(shape) > std::numeric_limits<std::int32_t>::max()) {
    return {fmt::format("{} slots are more than 32 bits can count", slots_for(shape))};
  }
  Arena arena;
  const Scratch scratch(arena, shape, shape.rows, options.fp8);
  return {{}, Projections::bytes(slots_for(shape), shape.width), arena.peak(), options.fp8, gemm::panel};
}

}  // namespace sheaf::cuda::experts
