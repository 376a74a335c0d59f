#include "cuda/attention/schedule.hpp"
#include "cuda/context.hpp"
#include "cuda/device/warp_mma.cuh"

// The lists are short. So one warp finds each entry's place by counting those that come before it, which
// needs no scan, no sort and no order among the slots.

namespace sheaf::cuda::attention {
namespace {

constexpr int warps = 4;
constexpr int list_warps = 8;

__device__ int own_entry() { return static_cast<int>(blockIdx.x) * warps + warp_index(); }

/// The sum of `term(i)` over a range, in every lane.
template <class Term>
__device__ auto warp_total(int begin, int end, Term term) {
  decltype(term(0)) sum = 0;
#pragma unroll 4
  for (int i = begin + lane_index(); i < end; i += warp_size) sum += term(i);
  for (int step = 1; step < warp_size; step *= 2) sum += __shfl_xor_sync(all_lanes, sum, step);
  return sum;
}

/// The sum of `term(i)` for `i < count`, in every thread of a block of `list_warps`. Each place that calls it
/// has a `Term` of its own, and so its own shared memory.
template <class Term>
__device__ auto block_total(int count, Term term) {
  __shared__ decltype(term(0)) of_warps[list_warps];
  const int share = (count + list_warps - 1) / list_warps;
  const int warp = warp_index();
  const auto own = warp_total(warp * share, min(count, (warp + 1) * share), term);
  if (lane_index() == 0) of_warps[warp] = own;
  __syncthreads();
  return warp_total(0, list_warps, [&](int i) { return of_warps[i]; });
}

/// The first index below `count` at which `reached` holds, as it does from there on; or `count`.
template <class Reached>
__device__ int first_where(int count, Reached reached) {
  int low = 0;
  while (low < count) {
    const int middle = (low + count) / 2;
    if (reached(middle)) {
      count = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

struct Mask {
  bool causal;
  int window;
};

/// The keys that the blocks of one query piece see.
struct VisibleKeys {
  int length = 0;
  int diagonal = 0;
  int key_length = 0;
  int first_key_row = 0;
  int first_in_window = 0;  ///< the block of keys where the first row's window starts; negative before them

  __device__ VisibleKeys(const Piece& piece, const PieceTable& keys, Mask mask) : length(piece.length) {
    if (length == 0) return;
    key_length = keys.pieces[piece.document].length;
    first_key_row = keys.pieces[piece.document].first_row;
    diagonal = mask.causal ? piece.offset : key_length;
    const int first_key = diagonal + 1 - mask.window;
    first_in_window = first_key >= 0 ? first_key / block_rows : -blocks_in(-first_key);
  }

  __device__ int skipped(int block) const { return max(0, first_in_window + block) * block_rows; }

  __device__ int keys(int block) const {
    return min(key_length, diagonal + min(length, (block + 1) * block_rows));
  }

  /// Pairs of the first `count` blocks. Each full one meets one more than the last, to the document's end.
  __device__ Index pairs(int count) const {
    if (count == 0) return 0;
    const Index start = blocks_in(diagonal);
    const Index most = blocks_in(key_length);
    const Index rising = max(Index{0}, min(Index{count - 1}, most - start));
    const auto triangle = [](Index n) { return n > 0 ? n * (n + 1) / 2 : 0; };
    return rising * start + triangle(rising) + (count - 1 - rising) * most + blocks_in(keys(count - 1)) -
           (triangle(first_in_window + count - 1) - triangle(first_in_window - 1));
  }
};

/// A whole thread block takes each slot, since the time goes into the latency of a walk over all the others.
__global__ void list_queries(Schedule schedule, PieceTable queries, PieceTable keys, Mask mask) {
  const int slot = static_cast<int>(blockIdx.x);
  const int slots = static_cast<int>(queries.slots);
  if (slot == slots) {
    schedule.round_begin[0] = 0;
    schedule.round_begin[schedule.rounds] =
        block_total(slots, [&](int i) { return blocks_in(queries.pieces[i].length); });
  }
  if (slot >= slots || queries.pieces[slot].length == 0) return;

  const Piece piece = queries.pieces[slot];
  const auto blocks_if_earlier = [&](int i) {
    const Piece other = queries.pieces[i];
    const bool earlier = other.document != piece.document ? other.document < piece.document
                         : other.offset != piece.offset   ? other.offset < piece.offset
                                                          : i < slot;
    return earlier ? blocks_in(other.length) : 0;
  };
  const int first = block_total(slots, blocks_if_earlier);
  const Index pairs = block_total(schedule.keys != nullptr ? slots : 0, [&](int i) {
    return VisibleKeys(queries.pieces[i], keys, mask).pairs(blocks_if_earlier(i));
  });

  const VisibleKeys visible(piece, keys, mask);
  for (int block = threadIdx.x; block < blocks_in(piece.length); block += blockDim.x) {
    const int row = block * block_rows;
    const int skipped = visible.skipped(block);
    schedule.queries[first + block] = {.first_row = piece.first_row + row,
                                       .rows = min(block_rows, piece.length - row),
                                       .diagonal = visible.diagonal + row - skipped,
                                       .keys = visible.keys(block) - skipped,
                                       .first_key_row = visible.first_key_row + skipped,
                                       .document = piece.document,
                                       .pairs_before = pairs + visible.pairs(block)};
  }
}

/// Also finds where the rounds begin.
__global__ void list_keys(Schedule schedule, PieceTable keys) {
  const int document = own_entry();
  const int slots = static_cast<int>(keys.slots);
  if (document > slots) return;
  const int count = schedule.round_begin[schedule.rounds];
  const int first = warp_total(0, document, [&](int i) { return tiles_in(keys.pieces[i].length); });
  if (document == slots) {
    *schedule.key_count = first;
    for (int round = 1 + lane_index(); round < schedule.rounds; round += warp_size) {
      schedule.round_begin[round] = first_where(
          count, [&](int i) { return schedule.queries[i].pairs_before >= round * schedule.round_pairs; });
    }
    return;
  }

  const Piece piece = keys.pieces[document];
  for (int tile = lane_index(); tile < tiles_in(piece.length); tile += warp_size) {
    const int position = tile * tile_rows;
    const int row = piece.first_row + position;
    const auto first_past = [&](bool whole_block) {
      return first_where(count, [&](int i) {
        const QueryBlock& query = schedule.queries[i];
        return query.document != document ? query.document > document
                                          : query.first_key_row + (whole_block ? 0 : query.keys) > row;
      });
    };
    schedule.keys[first + tile] = {.first_row = row,
                                   .rows = min(tile_rows, piece.length - position),
                                   .first_query = first_past(false),
                                   .end_query = first_past(true),
                                   .slot = first + tile,
                                   .first = true,
                                   .last = true};
  }
}

/// The place of `own` when a range is sorted by falling `length`, with ties in their old order.
template <class Length>
__device__ int rank_of(int own, int begin, int end, Length length) {
  const int mine = length(own);
  return begin + warp_total(begin, end, [&](int i) {
           const int other = length(i);
           return other > mine || (other == mine && i < own) ? 1 : 0;
         });
}

__device__ void place_query(const Schedule& schedule, int own) {
  const int round = first_where(schedule.rounds, [&](int r) { return schedule.round_begin[r + 1] > own; });
  if (round == schedule.rounds) return;
  const int rank = rank_of(own, schedule.round_begin[round], schedule.round_begin[round + 1],
                           [&](int i) { return schedule.queries[i].keys; });
  if (lane_index() == 0) schedule.sorted_queries[rank] = schedule.queries[own];
}

/// A key tile that no query sees gets an idle task in round 0, which writes its zeros.
__device__ KeyTask task_in_round(KeyTask task, int round, int begin, int end) {
  if (task.first_query == task.end_query) {
    if (round != 0) task.rows = 0;
    return task;
  }
  task.first = task.first_query >= begin;
  task.last = task.end_query <= end;
  task.first_query = max(task.first_query, begin);
  task.end_query = min(task.end_query, end);
  if (task.first_query >= task.end_query) task.rows = 0;
  return task;
}

/// Tasks within a factor of two of each other stay in row order, since neighbours read the same queries.
__device__ void place_task(const Schedule& schedule, int round, int own) {
  const int count = *schedule.key_count;
  const int begin = schedule.round_begin[round];
  const int end = schedule.round_begin[round + 1];
  const auto task_of = [&](int i) { return task_in_round(schedule.keys[i], round, begin, end); };
  if (own == 0) {
    schedule.task_counts[round % listed_rounds] =
        warp_total(0, count, [&](int i) { return task_of(i).rows > 0 ? 1 : 0; });
  }
  if (own >= count || task_of(own).rows == 0) return;
  const int rank = rank_of(own, 0, count, [&](int i) {
    const KeyTask task = task_of(i);
    return task.rows == 0 ? -1 : 32 - __clz(task.end_query - task.first_query);
  });
  if (lane_index() == 0)
    schedule.tasks[Index{round % listed_rounds} * schedule.key_slots + rank] = task_of(own);
}

/// The tasks of the rounds from `first` on. Round −1 stands for the queries.
__global__ void sort_longest_first(Schedule schedule, int first) {
  const int round = first + static_cast<int>(blockIdx.y);
  round < 0 ? place_query(schedule, own_entry()) : place_task(schedule, round, own_entry());
}

unsigned grid_for(Index entries) { return static_cast<unsigned>(ceil_div(entries, warps)); }

}  // namespace

void build_schedule(const Context& context, const Schedule& schedule, const PieceTable& queries,
                    const PieceTable& keys, const AttentionShape& shape) {
  constexpr int threads = warps * warp_size;
  list_queries<<<queries.slots + 1, list_warps * warp_size, 0, context.stream>>>(
      schedule, queries, keys, {shape.causal, window_of(shape)});
  dim3 grid(grid_for(schedule.query_slots));
  if (schedule.keys != nullptr) {
    list_keys<<<grid_for(keys.slots + 1), threads, 0, context.stream>>>(schedule, keys);
    grid = dim3(max(grid.x, grid_for(schedule.key_slots)), 1 + min(schedule.rounds, listed_rounds));
  }
  sort_longest_first<<<grid, threads, 0, context.stream>>>(schedule, -1);
  check(cudaGetLastError(), "scheduling attention");
}

void list_tasks(const Context& context, const Schedule& schedule, int round) {
  if (round == 0 || round % listed_rounds != 0) return;
  const dim3 grid(grid_for(schedule.key_slots), min(schedule.rounds - round, listed_rounds));
  sort_longest_first<<<grid, warps * warp_size, 0, context.stream>>>(schedule, round);
  check(cudaGetLastError(), "scheduling attention");
}

}  // namespace sheaf::cuda::attention
