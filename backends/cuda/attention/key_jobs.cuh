#pragma once

#include <algorithm>
#include <cstddef>

#include "cuda/attention/tiles.cuh"

// The loader's side of `key_gradients`: it takes jobs, and streams their tiles through shared memory.

namespace sheaf::cuda::attention::keys {

struct Parameters {
  CUtensorMap q;
  CUtensorMap k;
  CUtensorMap v;
  CUtensorMap dout;
  const KeyTask* tasks;
  const std::int32_t* task_count;
  const QueryBlock* queries;
  BackwardBuffers buffers;
  HeadMatrix dk;
  HeadMatrix dv;
  Index first_pair;  ///< of the round
  int round;
  int query_heads;
  int kv_heads;
  float scale;
  float log2_scale;
  int window;
  int picks;
};

/// A task for one KV head and one split of its query heads. One without rows ends the kernel.
struct Job {
  KeyTask task;
  int kv_head;
  int split;

  __device__ bool idle() const { return task.first_query == task.end_query; }
};

/// What the loader tells the workers about one tile of queries.
struct alignas(16) Step {
  TileStatistics statistics;
  std::uint16_t picked[tile_rows];  ///< if `sparse`: the queries' part of a `PickedTile`
  std::byte* scores;
  int shift;  ///< key `r` of the tile is seen from query `r + shift` on
  std::uint8_t keys;
  bool masked;
  bool last;
  bool sparse;
};

/// A job's first use of the ring brings k and v. Each further one brings q and dout for a step.
template <int Width>
struct Shared {
  /// The workers hold two or three stages. Narrow heads have short steps, and need more to hide a load.
  static constexpr unsigned stages = std::min(768 / Width, 8);
  static constexpr unsigned jobs = 16;  ///< more than the loader can be ahead
  using Tile = SharedTile<tile_rows, Width>;
  /// Registers hold this many columns of k or v, and a `Rest` the others.
  static constexpr int held_cols = std::min(Width, 192);
  using Rest = SharedTile<tile_rows, 64>;

  static constexpr int rest_at = stages * 2 * Tile::bytes;
  static constexpr int weights_at = rest_at + (held_cols < Width ? 2 * Rest::bytes : 0);
  static constexpr int steps_at = weights_at + 2 * score_tile_bytes;
  static constexpr int jobs_at = steps_at + stages * sizeof(Step);
  static constexpr int barriers_at = jobs_at + jobs * sizeof(Job);
  static constexpr int bytes = barriers_at + Ring<stages>::bytes + Ring<2>::bytes;

  std::uint32_t base = dynamic_shared();
  Ring<stages> ring{{base + barriers_at}};
  Ring<2> weights_ring{{base + barriers_at + Ring<stages>::bytes}};

  /// k or q for the value worker, v or dout for the key worker.
  __device__ Tile tile(unsigned n, int worker) const {
    return {base + (n % stages * 2 + worker) * Tile::bytes};
  }
  __device__ Rest rest(int worker) const { return {base + rest_at + worker * Rest::bytes}; }
  __device__ uint4& weights(unsigned m, int offset) const {
    return shared_at<uint4>(base + weights_at + m % 2 * score_tile_bytes + offset);
  }
  __device__ std::uint32_t step_address(unsigned n) const {
    return base + steps_at + n % stages * sizeof(Step);
  }
  __device__ Step& step(unsigned n) const { return shared_at<Step>(step_address(n)); }
  __device__ Job& job(unsigned j) const { return shared_at<Job>(base + jobs_at + j % jobs * sizeof(Job)); }
};

inline constexpr int value_worker = 0;
inline constexpr int key_worker = 1;

/// Thread blocks take the jobs in order, as they become free; which one runs a job changes no result. Runs of
/// neighbouring tasks start together on the same heads, so that they find each other's loads in the L2 cache.
__device__ __forceinline__ Job take_job(const Parameters& p) {
  constexpr int run_length = 16;
  const int streams = p.kv_heads * p.buffers.splits;
  const int ticket = atomicAdd(p.buffers.tickets + p.round, 1);
  const int count = *p.task_count;
  if (ticket >= count * streams) return {};
  const int first = ticket / (run_length * streams) * run_length;
  const int length = min(run_length, count - first);
  const int place = ticket - first * streams;
  const int stream = place / length;
  return {p.tasks[first + place % length], stream / p.buffers.splits, stream % p.buffers.splits};
}

/// Goes from the last query to the first, so that the jobs of a document read the same tiles at about the
/// same time.
template <bool HasIndex, int Width>
__device__ __forceinline__ void load_steps(const Parameters& p, const Job& job, const Shared<Width>& shared,
                                           unsigned& n) {
  const KeyTask& task = job.task;
  const int heads = p.query_heads / p.kv_heads / p.buffers.splits;
  const int first_head = (job.kv_head * p.buffers.splits + job.split) * heads;
  for (int index = task.end_query - 1; index >= task.first_query; --index) {
    const QueryBlock block = p.queries[index];
    const int position = task.first_row - block.first_key_row;
    const int first_tile = block.sees(0, position) ? 0 : 1;
    for (int head = first_head + heads - 1; head >= first_head; --head) {
      for (int tile = (block.rows - 1) / tile_rows; tile >= first_tile; --tile, ++n) {
        shared.ring.wait_empty(n);
        Step& step = shared.step(n);
        const int shift = position - block.diagonal - tile * tile_rows;
        step.scores = p.buffers.scores + scores_offset(block, head, p.query_heads, p.first_pair) +
                      (position / tile_rows * 2 + tile) * score_tile_bytes;
        step.shift = shift;
        step.keys = task.rows;
        step.masked = shift > 1 - tile_rows || task.rows < tile_rows || shift + p.window < tile_rows;
        step.last = index == task.first_query && head == first_head && tile == first_tile;
        const bool sparse = HasIndex && block.is_sparse(p.picks);
        if constexpr (HasIndex) step.sparse = sparse;

        const int row = block.first_row + tile * tile_rows;
        const Barrier full = shared.ring.full(n);
        full.arrive_expecting(2 * Shared<Width>::Tile::bytes + sizeof(TileStatistics) +
                              (sparse ? sizeof step.picked : 0));
        if (sparse) {
          const PickedTile* const tiles = p.buffers.picked + 2 * (block.pairs_before - p.first_pair);
          load_bytes(shared.step_address(n) + offsetof(Step, picked),
                     tiles[position / tile_rows].of_query + tile * tile_rows, sizeof step.picked, full);
        }
        load_bytes(shared.step_address(n),
                   p.buffers.statistics + (Index{index} * p.query_heads + head) * 2 + tile,
                   sizeof(TileStatistics), full);
        load_head(shared.tile(n, value_worker), p.q, head, row, full);
        load_head(shared.tile(n, key_worker), p.dout, head, row, full);
      }
    }
  }
}

template <bool HasIndex, int Width>
__device__ __forceinline__ void load(const Parameters& p, const Shared<Width>& shared) {
  unsigned n = 0;
  for (unsigned j = 0;; ++j) {
    Job& job = shared.job(j);
    job = take_job(p);
    shared.ring.wait_empty(n);
    const Barrier full = shared.ring.full(n);
    if (job.task.rows == 0) return full.arrive();
    full.arrive_expecting(2 * Shared<Width>::Tile::bytes);
    load_head(shared.tile(n, value_worker), p.k, job.kv_head, job.task.first_row, full);
    load_head(shared.tile(n, key_worker), p.v, job.kv_head, job.task.first_row, full);
    load_steps<HasIndex>(p, job, shared, ++n);
  }
}

}  // namespace sheaf::cuda::attention::keys
