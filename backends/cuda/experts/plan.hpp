#pragma once

#include <limits>

#include "backend/experts.hpp"
#include "cuda/experts/grouped.hpp"
#include "cuda/experts/kernels.hpp"
#include "cuda/plan.hpp"

namespace sheaf::cuda {
namespace experts {

/// In CUTLASS, a weight's gradient sums over whole groups of 16 bytes.
constexpr Index slot_alignment(Path path) { return path == Path::own ? gemm::panel : 8; }

inline Index slots_for(const ExpertsShape& shape, Path path) {
  const Index slots = shape.slots(slot_alignment(path));
  return path == Path::own ? round_up(slots, fp8::Codes::line) : slots;  // for `fp8::FilledRows`
}

/// The fp8 copies of one GEMM's operands.
struct Casts {
  fp8::Copies input;
  fp8::Copies weights;
};

struct Saved {
  Projections projections;  ///< empty if they lie in a `SlotPool`
  // Each matrix's input at its adapter's rank.
  Matrix gate_up_reduced;
  Matrix down_reduced;

  Saved(Arena& arena, const ExpertsShape& shape) {
    const Index slots = slots_for(shape, Path::own);
    projections = {arena.take<std::byte>(shape.choices > 0 ? 0 : Projections::bytes(slots, shape.width)),
                   static_cast<int>(round_up(shape.width, Projections::block_cols))};
    gate_up_reduced = arena.matrix(DType::bf16, slots, shape.rank);
    down_reduced = arena.matrix(DType::bf16, slots, shape.rank);
  }
};

struct Scratch {
  Schedule schedule;
  Matrix activations;
  Matrix results;  ///< [slots, hidden], before each row's are summed
  Matrix projection_grads;
  Matrix prob_parts;  ///< a row for each tile across the width, and a last one for the bias
  Matrix d_reduced;   ///< an output's gradient at its adapter's rank

  // In fp8 alone. A weight's gradient also reads the input of the GEMM that carries the gradient back.
  Casts gate_up;
  Casts down;
  Casts down_dgrad;
  Casts gate_up_dgrad;
  fp8::Copies gate_up_wgrad;  ///< x
  fp8::Copies down_wgrad;     ///< the activations

  Scratch(Arena& arena, const ExpertsShape& shape, Index rows, bool in_fp8) {
    const Index slots = slots_for(shape, Path::own);
    const Index bands = Schedule::most_bands(slots, shape.experts);
    schedule = {.experts = shape.experts,
                .totals = arena.take<Schedule::Totals>(1),
                .bands = {arena.take<SlotRange>(bands), arena.take<SlotRange>(bands)},
                .by_load = arena.take<SlotRange>(shape.experts)};
    // Rows start on cache lines.
    const auto expert_wide = [&](Index count) {
      return arena.matrix(DType::bf16, count, round_up(shape.width, gemm::panel)).col_range(0, shape.width);
    };
    activations = expert_wide(slots);
    projection_grads = expert_wide(2 * slots);
    results = arena.matrix(DType::bf16, slots, shape.hidden);
    prob_parts =
        arena.matrix(DType::f32, ceil_div(shape.width, gemm::tile_cols) + (shape.biases ? 1 : 0), slots);
    d_reduced = arena.matrix(DType::bf16, slots, shape.rank);
    if (in_fp8) lay_out_casts(arena, shape, rows);
  }

 private:
  /// Casts that no later GEMM reads share their memory with the next.
  void lay_out_casts(Arena& arena, const ExpertsShape& shape, Index rows) {
    using enum fp8::Format;
    using fp8::Copies;
    Arena* const if_trained = shape.frozen ? nullptr : &arena;
    const auto plain = [&](fp8::Format format, Index count, Index cols) {
      return Copies::lay_out(format, count, cols, &arena, nullptr);
    };
    const auto turned = [&](Index count, Index cols) {
      return Copies::lay_out(e4m3, count, cols, nullptr, &arena);
    };
    const Index gate_up_rows = 2 * shape.experts * shape.width;
    const Index down_rows = shape.experts * shape.hidden;
    const Index start = arena.used();
    gate_up = {plain(e4m3, rows, shape.hidden),
               shape.frozen ? Copies() : plain(e4m3, gate_up_rows, shape.hidden)};
    arena.rewind(start);
    down = {plain(e4m3, activations.rows, shape.width),
            shape.frozen ? Copies() : plain(e4m3, down_rows, shape.width)};
    arena.rewind(start);
    down_dgrad.input = plain(e5m2, rows, shape.hidden);
    const Index middle = shape.frozen ? start : arena.used();
    down_dgrad.weights = turned(down_rows, shape.width);
    arena.rewind(middle);
    gate_up_dgrad = {Copies::lay_out(e5m2, projection_grads.rows, shape.width, &arena, if_trained),
                     turned(gate_up_rows, shape.hidden)};
    if (shape.frozen) return;
    gate_up_wgrad = plain(e4m3, rows, shape.hidden);
    down_wgrad = turned(activations.rows, shape.width);
  }
};

struct GroupedBuffers {
  Matrix projections;  ///< saved: [slots, 2 × width], the gate first
  Matrix wide;         ///< [slots, hidden]: gathered rows, and then the results that go back to rows
  Matrix narrow;       ///< [slots, width]: the activations, or their gradient
  Matrix projection_grads;
  void* workspace;

  GroupedBuffers(Arena& saved, Arena& scratch, const Gpu& gpu, const ExpertsShape& shape, Index slots)
      : projections(saved.matrix(DType::bf16, slots, 2 * shape.width)),
        wide(scratch.matrix(DType::bf16, slots, shape.hidden)),
        narrow(scratch.matrix(DType::bf16, slots, shape.width)),
        projection_grads(scratch.matrix(DType::bf16, slots, 2 * shape.width)),
        workspace(scratch.take<std::byte>(grouped_workspace_bytes(shape.experts, gpu.multiprocessors))) {}
};

/// Whether the GEMMs save clearly more time in fp8 than the casts take. The terms are the shares of the
/// saving that go to the casts of the weights, of the rows and of the slots.
inline bool gains_from_fp8(const ExpertsShape& shape) {
  const auto share = [](double cost, Index uses) { return cost / static_cast<double>(uses); };
  return share(550 * static_cast<double>(shape.experts), shape.usual_choices()) +
             share(250, shape.top_k * shape.width) + share(375, shape.hidden) <
         0.9;
}

}  // namespace experts

inline Plan plan_for(const Gpu& gpu, const ExpertsShape& shape) {
  using namespace experts;
  if (const char* reason = gemm::objection(gpu, shape.type)) return {reason};
  if (shape.hidden % 8 != 0 || shape.width % 8 != 0) {
    return {fmt::format("the hidden size {} and the experts' width {} must be multiples of 8", shape.hidden,
                        shape.width)};
  }
  const Index slots = slots_for(shape, Path::own);
  if (slots > std::numeric_limits<std::int32_t>::max()) {
    return {fmt::format("{} slots are more than 32 bits can count", slots)};
  }
  Arena saved;
  Arena scratch;
  // Also where fp8 is allowed: our kernels for it would leave tcgen05 unused. But only they have adapters,
  // biases and clamps.
  const bool is_plain = shape.rank == 0 && !shape.biases && shape.clamped.limit == 0;
  if (gpu.has_tcgen05() && gpu.cutlass_target != 0 && is_plain) {
    const GroupedBuffers counted(saved, scratch, gpu, shape, slots_for(shape, Path::library));
    return {{}, Path::library, false, "cuda (CUTLASS grouped products)", saved.peak(), scratch.peak()};
  }
  const bool fp8 = shape.fp8 && shape.hidden % 16 == 0 && shape.width % 16 == 0 &&
                   (gpu.tuning.always_fp8 || shape.frozen || gains_from_fp8(shape));
  const Saved kept(saved, shape);
  const Scratch counted(scratch, shape, shape.rows, fp8);
  const std::string name = fmt::format("cuda (fused grouped products, {}{})", gpu.instruction_name(),
                                       !fp8           ? ""
                                       : shape.frozen ? ", held in fp8"
                                                      : ", fp8");
  return {{},
          Path::own,
          fp8,
          name,
          saved.peak(),
          scratch.peak(),
          shape.choices > 0 ? Projections::bytes(1, shape.width) : 0};
}

}  // namespace sheaf::cuda
