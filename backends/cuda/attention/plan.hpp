#pragma once

#include <algorithm>
#include <utility>

#include "cuda/attention/cudnn.hpp"
#include "cuda/plan.hpp"

namespace sheaf::cuda {
namespace attention {

/// The blocks of the longest document.
inline Index widest_of(const AttentionShape& shape) {
  return ceil_div(std::min(shape.longest, shape.key_rows), block_rows);
}

/// An upper bound, over all tables that the shape allows, of the (query block, key block) pairs that are not
/// masked.
inline Index most_pairs(const AttentionShape& shape, bool whole_documents) {
  const Index widest = widest_of(shape);
  const Index for_each = std::min<Index>(widest, blocks_in(window_of(shape)) + 2);
  Index for_any = block_slots(shape.query_rows, shape.query_slots) * for_each;
  if (turns_of(shape) == 2) {
    // A piece's last block sees no more than its document, which has two pieces.
    for_any = std::min(
        for_any, shape.query_rows / block_rows * for_each + 2 * block_slots(shape.key_rows, shape.key_slots));
  }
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

/// Into how many jobs to split a KV head's query heads: enough that the longest job of a typical pack is
/// shorter than a multiprocessor's share of all.
inline int splits_for(const Gpu& gpu, const AttentionShape& shape) {
  const Index group = shape.query_heads / shape.kv_heads;
  const Index key_tiles = ceil_div(shape.key_rows, tile_rows) * shape.kv_heads;
  Index splits = std::min<Index>(group, shape.longest > short_document ? 2 : 1);

  while (splits < group && (group % splits != 0 || key_tiles * splits < 3 * Index{gpu.multiprocessors}))
    ++splits;
  return static_cast<int>(splits);
}

/// The memory of our own kernels. `bounds` are those of a call, within the shape's.
class Layout {
 public:
  Layout(const Gpu& gpu, const AttentionShape& shape) : shape_(shape), splits_(splits_for(gpu, shape)) {
    const Index score_bytes =
        gpu.tuning.score_bytes > 0 ? gpu.tuning.score_bytes : default_score_bytes(shape);
    const Index affordable = std::max<Index>(1, score_bytes / (shape.query_heads * pair_bytes));
    round_pairs_ = std::min(affordable, most_pairs(shape, turns_of(shape) == 1) + 1);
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

  Saved lay_out_saved(Arena& arena) const {
    float* const lse = arena.take<float>(shape_.query_rows * shape_.query_heads);
    if (shape_.index.heads == 0) return {lse};
    const KeyIndex& index = shape_.index;
    return {lse, arena.matrix(DType::bf16, shape_.query_rows, index.heads * index.head_size),
            arena.matrix(DType::bf16, ceil_div(shape_.key_rows, group_keys), index.head_size)};
  }

  std::pair<Schedule, BackwardBuffers> lay_out_backward(Arena& arena, const AttentionShape& bounds,
                                                        int rounds) const {
    Schedule schedule = lay_out_queries(arena, bounds, rounds);
    schedule.key_slots = static_cast<int>(tile_slots(bounds.key_rows, bounds.key_slots));
    schedule.keys = arena.take<KeyTask>(schedule.key_slots);
    schedule.task_counts = arena.take<std::int32_t>(listed_rounds);
    schedule.key_count = arena.take<std::int32_t>(1);
    schedule.tasks = arena.take<KeyTask>(Index{std::min(rounds, listed_rounds)} * schedule.key_slots);

    BackwardBuffers buffers;
    buffers.statistics = arena.take<TileStatistics>(schedule.query_slots * bounds.query_heads * 2);
    buffers.scores = arena.take<std::byte>(room_for(round_pairs_, bounds) * bounds.query_heads * pair_bytes);
    // A step may read one tile past the pairs.
    if (shape_.index.heads > 0)
      buffers.picked = arena.take<PickedTile>(2 * room_for(round_pairs_, bounds) + 1);
    buffers.splits = splits_;
    buffers.tickets = arena.take<std::int32_t>(counters(schedule));
    buffers.turns = buffers.tickets + rounds;
    buffers.partial =
        arena.take<float>(bounds.key_rows * bounds.kv_heads * 2 * padded_head_size(bounds.head_size));
    return {schedule, buffers};
  }

 private:
  /// A round's last query block may start at its last pair.
  static Index room_for(Index round_pairs, const AttentionShape& bounds) {
    return round_pairs + widest_of(bounds);
  }

  AttentionShape shape_;
  int splits_;
  Index round_pairs_ = 0;
};

inline std::string objection(const Gpu& gpu, const AttentionShape& shape) {
  if (shape.type != DType::bf16) return fmt::format("its attention needs bf16, not {}", name_of(shape.type));
  if (const KeyIndex& index = shape.index;
      index.heads > 0 &&
      (index.block != group_keys || index.head_size % 2 != 0 || index.head_size > most_index_head_size)) {
    return fmt::format("its index needs blocks of {} keys and an even head size up to {}, not {} and {}",
                       group_keys, most_index_head_size, index.block, index.head_size);
  }
  if (shape.head_size < 8 || shape.head_size > 256 || shape.head_size % 8 != 0) {
    return fmt::format("its attention needs a head size that is a multiple of 8 up to 256, not {}",
                       shape.head_size);
  }
  if (shape.kv_heads < 1 || shape.query_heads < 1 || shape.query_heads % shape.kv_heads != 0) {
    return fmt::format("{} query heads cannot share {} KV heads evenly", shape.query_heads, shape.kv_heads);
  }
  if (gpu.compute_capability < 90) {
    return fmt::format("its attention needs compute capability 9.0 or later, not {}.{}",
                       gpu.compute_capability / 10, gpu.compute_capability % 10);
  }
  return {};
}

inline Path path_for(const Gpu& gpu, const AttentionShape& shape) {
  // Our forward pass beats cuDNN's with wgmma, but not with mma.sync.
  if (gpu.has_wgmma() || shape.window > 0 || shape.sinks || shape.index.heads > 0) return Path::own;
  const bool narrow = shape.head_size <= 128;
  // 9.11 is the first without known faults in attention that also takes heads of 256 on Blackwell.
  if (gpu.cudnn_version < 91100 || turns_of(shape) == 0 || !(narrow || shape.head_size == 256))
    return Path::own;
  // Only there is its backward pass deterministic without memory for the square of the rows.
  const bool backward =
      gpu.has_tcgen05() && gpu.cudnn_version >= (narrow ? 91801 : 92500) && shape.head_size % 16 == 0;
  return backward ? Path::library : Path::library_forward;
}

}  // namespace attention

inline Plan plan_for(const Gpu& gpu, const AttentionShape& shape) {
  using namespace attention;
  if (std::string reason = objection(gpu, shape); !reason.empty()) return {std::move(reason)};
  const Path path = path_for(gpu, shape);
  std::string name = fmt::format("cuda ({})", gpu.instruction_name());
  // Our kernels take the calls that cuDNN cannot, so every path has their scratch.
  Arena scratch;
  const Layout layout(gpu, shape);
  layout.lay_out_backward(scratch, shape, layout.rounds_for(shape, false));
  scratch.rewind(0);
  if (path == Path::library) {
    name = "cuda (cuDNN)";
    CudnnScratch::for_backward(scratch, shape, gpu.tuning.cudnn_spare_bytes);
  } else if (path == Path::library_forward) {
    name = fmt::format("cuda (cuDNN forward, {} backward)", gpu.instruction_name());
    CudnnScratch::for_forward(scratch, shape);
  }
  Arena saved;
  layout.lay_out_saved(saved);
  return {{}, path, false, name, saved.peak(), scratch.peak()};
}

}  // namespace sheaf::cuda
