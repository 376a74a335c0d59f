#pragma once

#include <algorithm>
#include <utility>

#include "core/error.hpp"
#include "cuda/attention/kernels.hpp"
#include "cuda/footprint.hpp"

namespace sheaf::cuda::attention {

/// No tables within the shape's bounds have more pairs of blocks that meet.
inline Index most_pairs(const AttentionShape& shape, bool whole_documents) {
  const Index widest = ceil_div(std::min(shape.longest, shape.key_rows), block_rows);
  const Index for_any = block_slots(shape.query_rows, shape.query_slots) * widest;
  if (!whole_documents) return for_any;
  // A document of n blocks has n (n + 1) / 2 pairs if causal, and n² otherwise: one for its last block, and
  // at most this many for each full one.
  const Index for_each_full = shape.causal ? ceil_div(widest + 2, 2) : widest + 1;
  // The scratch memory is sized by `for_any`, so a call must never count more.
  return std::min(for_any, shape.query_slots + shape.query_rows / block_rows * for_each_full);
}

/// Documents up to this length give many short tasks; longer ones give a round only a few long ones.
constexpr Index short_document = 8192;

/// Each round ends with idle multiprocessors, so a round should be long. Its memory holds a number of scores
/// for each row and head, or a fixed amount if that is more, and so never grows with the rows' square.
inline Index default_score_bytes(const AttentionShape& shape) {
  constexpr Index least = Index{5} << 28;
  const Index scores = shape.longest > short_document ? 2048 : 1024;
  return std::max(least, shape.query_rows * shape.query_heads * scores * size_of(DType::bf16));
}

/// Enough that the longest task of a typical pack is shorter than a multiprocessor's share of all.
inline int splits_for(const Context& context, const AttentionShape& shape) {
  const Index group = shape.query_heads / shape.kv_heads;
  const Index key_tiles = ceil_div(shape.key_rows, tile_rows) * shape.kv_heads;
  Index splits = std::min<Index>(group, shape.longest > short_document ? 2 : 1);

  while (splits < group && (group % splits != 0 || key_tiles * splits < 3 * Index{context.multiprocessors}))
    ++splits;
  return static_cast<int>(splits);
}

/// The scratch memory of our own kernels. `bounds` are those of a call, within the shape's.
class Layout {
 public:
  Layout(const Context& context, const AttentionShape& shape, Index score_bytes)
      : shape_(shape), splits_(splits_for(context, shape)) {
    const bool one_table = shape.query_rows == shape.key_rows && shape.query_slots == shape.key_slots;
    const Index affordable = std::max<Index>(1, score_bytes / (shape.query_heads * pair_bytes));
    round_pairs_ = std::min(affordable, most_pairs(shape, one_table) + 1);
  }

  Index counters(const Schedule& schedule) const {
    return schedule.rounds + schedule.key_slots * shape_.kv_heads * worker_warps;
  }

  int rounds_for(const AttentionShape& bounds, bool whole_documents) const {
    return static_cast<int>(most_pairs(bounds, whole_documents) / round_pairs_ + 1);
  }

  Schedule lay_out_queries(Arena& arena, const AttentionShape& bounds, int rounds) const {
    Schedule schedule;
    schedule.query_slots = static_cast<int>(block_slots(bounds.query_rows, bounds.query_slots));
    schedule.rounds = rounds;

    schedule.round_pairs = round_pairs_;
    schedule.queries = arena.take<QueryBlock>(schedule.query_slots);
    schedule.sorted_queries = arena.take<QueryBlock>(schedule.query_slots);
    schedule.round_begin = arena.take<std::int32_t>(rounds + 1);
    return schedule;
  }

  std::pair<Schedule, BackwardBuffers> lay_out_backward(Arena& arena, const AttentionShape& bounds,
                                                        int rounds) const {
    Schedule schedule = lay_out_queries(arena, bounds, rounds);
    schedule.key_slots = static_cast<int>(tile_slots(bounds.key_rows, bounds.key_slots));
    schedule.keys = arena.take<KeyTask>(schedule.key_slots);
    schedule.task_counts = arena.take<std::int32_t>(rounds);
    schedule.key_count = arena.take<std::int32_t>(1);
    schedule.tasks = arena.take<KeyTask>(Index{rounds} * schedule.key_slots);

    BackwardBuffers buffers;
    buffers.statistics = arena.take<TileStatistics>(schedule.query_slots * bounds.query_heads * 2);
    // A round's last query block may start at its last pair.
    const Index pairs = round_pairs_ + ceil_div(std::min(bounds.longest, bounds.key_rows), block_rows);
    buffers.scores = arena.take<std::byte>(pairs * bounds.query_heads * pair_bytes);
    buffers.splits = splits_;
    buffers.tickets = arena.take<std::int32_t>(counters(schedule));
    buffers.turns = buffers.tickets + rounds;
    buffers.partial =
        arena.take<float>(bounds.key_rows * bounds.kv_heads * 2 * padded_head_size(bounds.head_size));
    return {schedule, buffers};
  }

  Index saved_bytes() const {
    return round_up(shape_.query_rows * shape_.query_heads * Index{sizeof(float)}, Arena::alignment);
  }

  Index scratch_bytes() const {
    Arena arena;
    lay_out_backward(arena, shape_, rounds_for(shape_, false));
    return arena.peak();
  }

 private:
  AttentionShape shape_;
  int splits_;
  Index round_pairs_ = 0;
};

inline std::string objection(const Context& context, const AttentionShape& shape, Instruction instruction) {
  if (shape.type != DType::bf16) return fmt::format("its attention needs bf16, not {}", name_of(shape.type));
  if (shape.head_size < 8 || shape.head_size > 256 || shape.head_size % 8 != 0) {
    return fmt::format("its attention needs a head size that is a multiple of 8 up to 256, not {}",
                       shape.head_size);
  }
  if (shape.kv_heads < 1 || shape.query_heads < 1 || shape.query_heads % shape.kv_heads != 0) {
    return fmt::format("{} query heads cannot share {} KV heads evenly", shape.query_heads, shape.kv_heads);
  }
  if (context.compute_capability < 90) {
    return fmt::format("its attention needs compute capability 9.0 or later, not {}.{}",
                       context.compute_capability / 10, context.compute_capability % 10);
  }
  if (instruction == Instruction::wgmma && context.compute_capability != 90) return "only Hopper has wgmma";
  return {};
}

/// Leaves out cuDNN's forward pass, whose megabyte or two lie in the backward pass's scratch.
inline Footprint footprint(const Context& context, const AttentionShape& shape) {
  if (std::string reason = objection(context, shape, best_instruction(context)); !reason.empty())
    return {std::move(reason)};
  const Layout layout(context, shape, default_score_bytes(shape));
  return {{}, layout.saved_bytes(), layout.scratch_bytes()};
}

}  // namespace sheaf::cuda::attention
