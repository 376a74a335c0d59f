#include <cuda/atomic>

#include "cuda/attention/products.cuh"
#include "cuda/attention/tiles.cuh"

// dk, dv and dS. At head size 256 the two gradients of 64 keys fill half the registers, so a thread block has
// one tile of keys, and its workers differ:
//
//   worker 0:  Pᵀ = exp(k · qᵀ − log_sum)      dv += Pᵀ · dout
//   worker 1:  dSᵀ = Pᵀ ∘ (v · doutᵀ − δ)      dk += dSᵀ · q
//
// Only P passes between them, and each does its arithmetic while the other has the tensor cores. The two
// thread blocks of a key block form a cluster, and share each load of q and dout.

namespace sheaf::cuda::attention {
namespace {

constexpr int cluster = 2;

struct Parameters {
  CUtensorMap q;
  CUtensorMap k;
  CUtensorMap v;
  CUtensorMap dout;
  const KeyTask* tasks;
  const QueryBlock* queries;
  BackwardBuffers buffers;
  HeadMatrix dk;
  HeadMatrix dv;
  Index first_pair;  ///< of the round
  int round;
  int query_heads;
  int kv_heads;
  float scale;
};

/// This thread block's part of the grid.
struct Share {
  KeyTask task;
  int tile;
  int split;
  int kv_head;

  __device__ explicit Share(const Parameters& p)
      : task(p.tasks[blockIdx.x / 2 / p.buffers.splits / p.kv_heads]),
        tile(blockIdx.x % 2),
        split(blockIdx.x / 2 % p.buffers.splits),
        kv_head(blockIdx.x / 2 / p.buffers.splits % p.kv_heads) {}

  __device__ int first_row() const { return task.first_row + tile * tile_rows; }
  __device__ int rows() const { return task.rows - tile * tile_rows; }
  __device__ bool idle() const { return task.first_query == task.end_query; }
};

/// What the loader tells the workers about one tile of queries.
struct alignas(16) Step {
  TileStatistics statistics;
  std::byte* scores;
  int shift;  ///< key `r` of the tile is seen from query `r + shift` on
  int last;
};

template <int Width>
struct Shared {
  static constexpr unsigned stages = Width == 256 ? 2 : 4;
  using Tile = SharedTile<tile_rows, Width>;
  static constexpr int weights_at = (2 + 2 * stages) * Tile::bytes;
  static constexpr int steps_at = weights_at + stages * score_tile_bytes;
  static constexpr int barriers_at = steps_at + stages * sizeof(Step);
  static constexpr int bytes = barriers_at + 3 * Ring<stages>::bytes + Barrier::bytes;

  std::uint32_t base = shared_base();
  // Worker 1 alone releases q, and with it the step and the weights: it is the last to use them.
  Ring<stages> q_ring{{base + barriers_at}};
  Ring<stages> dout_ring{{q_ring.first.address + Ring<stages>::bytes}};
  Ring<stages> weights_ring{{dout_ring.first.address + Ring<stages>::bytes}};
  Barrier keys_full{weights_ring.first.address + Ring<stages>::bytes};

  __device__ Tile k() const { return {base}; }
  __device__ Tile v() const { return {base + Tile::bytes}; }
  __device__ Tile q(unsigned n) const { return {base + (2 + n % stages) * Tile::bytes}; }
  __device__ Tile dout(unsigned n) const { return {q(n).base + stages * Tile::bytes}; }
  __device__ std::uint32_t weights(unsigned n) const {
    return base + weights_at + n % stages * score_tile_bytes;
  }
  __device__ std::uint32_t step_address(unsigned n) const {
    return base + steps_at + n % stages * sizeof(Step);
  }
  __device__ Step& step(unsigned n) const { return shared_at<Step>(step_address(n)); }
};

/// Each thread block of the cluster loads every other panel for both.
template <class Tile>
__device__ __forceinline__ void share_head(Tile tile, const CUtensorMap& map, int head, int row, int rank,
                                           Barrier full) {
  for (int col = rank * 64; col < Tile::cols; col += cluster * 64) {
    broadcast_box<cluster>(tile.address(0, col), map, col, head, row, full);
  }
}

/// Goes from the last query to the first, so that the tasks of a document read the same tiles at about the
/// same time.
template <int Width>
__device__ __forceinline__ void load(const Parameters& p, const Share& share, const Shared<Width>& shared) {
  constexpr int tile_bytes = Shared<Width>::Tile::bytes;
  shared.keys_full.arrive_expecting(2 * tile_bytes);
  load_head(shared.k(), p.k, share.kv_head, share.first_row(), shared.keys_full);
  load_head(shared.v(), p.v, share.kv_head, share.first_row(), shared.keys_full);

  const int heads = p.query_heads / p.kv_heads / p.buffers.splits;
  const int first_head = (share.kv_head * p.buffers.splits + share.split) * heads;
  unsigned n = 0;
  for (int index = share.task.end_query - 1; index >= share.task.first_query; --index) {
    const QueryBlock block = p.queries[index];
    for (int head = first_head + heads - 1; head >= first_head; --head) {
      const Index pair =
          first_pair_of(block, head, p.query_heads, p.first_pair) + share.task.position / block_rows;
      for (int tile = (block.rows - 1) / tile_rows; tile >= 0; --tile, ++n) {
        const int row = block.first_row + tile * tile_rows;
        shared.q_ring.wait_empty(n);
        Step& step = shared.step(n);
        step.scores = p.buffers.scores + pair * pair_bytes + (share.tile * 2 + tile) * score_tile_bytes;
        step.shift = share.task.position - block.diagonal + (share.tile - tile) * tile_rows;
        step.last = index == share.task.first_query && head == first_head && tile == 0;
        const Barrier full = shared.q_ring.full(n);
        full.arrive_expecting(tile_bytes + sizeof(TileStatistics));
        share_head(shared.q(n), p.q, head, row, share.tile, full);
        load_bytes(shared.step_address(n),
                   p.buffers.statistics + (Index{index} * p.query_heads + head) * 2 + tile,
                   sizeof(TileStatistics), full);

        shared.dout_ring.wait_empty(n);
        shared.dout_ring.full(n).arrive_expecting(tile_bytes);
        share_head(shared.dout(n), p.dout, head, row, share.tile, shared.dout_ring.full(n));
      }
    }
  }
}

using Scores = Accumulator<tile_rows>;

/// The values of the two queries that `Scores::value[i]` and the next belong to.
__device__ __forceinline__ float2 query_pair(const float* values, int i) {
  return *reinterpret_cast<const float2*>(values + Scores::col(i));
}

__device__ __forceinline__ uint4 as_vector(const Fragment& f) {
  return {f.word[0], f.word[1], f.word[2], f.word[3]};
}

template <class Cores, int Width>
struct ValueWorker {
  const Shared<Width>& shared;
  float log2_scale;
  int keys;

  __device__ __forceinline__ void start_scores(Scores& scores, unsigned n) const {
    shared.q_ring.wait_full(n);
    Cores::dot_rows(scores, shared.k(), shared.q(n));
  }

  /// Returns whether this is the last step.
  __device__ __forceinline__ bool weigh(Scores& scores, Fragment (&weights)[4], unsigned n) const {
    const Step& step = shared.step(n);
    const int shift = step.shift;
    const bool last = step.last != 0;
    if (shift > 1 - tile_rows || keys < tile_rows) {
#pragma unroll
      for (int i = 0; i < Scores::size; ++i) {
        if (tile_row(i) >= keys || Scores::col(i) < tile_row(i) + shift) scores.value[i] = -INFINITY;
      }
    }
#pragma unroll
    for (int i = 0; i < Scores::size; i += 2) {
      const float2 log2_sum = query_pair(step.statistics.log2_sum, i);
      scores.value[i] = fast_exp2(fmaf(scores.value[i], log2_scale, -log2_sum.x));
      scores.value[i + 1] = fast_exp2(fmaf(scores.value[i + 1], log2_scale, -log2_sum.y));
    }
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      weights[part] = scores.fragment(part * 16);
      shared_at<uint4>(shared.weights(n) + fragment_offset(tile_row(0) / 16, part)) =
          as_vector(weights[part]);
    }
    shared.weights_ring.full(n).arrive();
    return last;
  }

  __device__ __forceinline__ void start_sum(Accumulator<Width>& sum, Fragment (&weights)[4],
                                            unsigned n) const {
    shared.dout_ring.wait_full(n);
    Cores::add_rows(sum, weights, shared.dout(n));
  }

  __device__ __forceinline__ void after_scores(unsigned /*n*/) const {}
  __device__ __forceinline__ void after_sum(unsigned n) const {
    shared.dout_ring.template release<cluster>(n);
  }
};

template <class Cores, int Width>
struct KeyWorker {
  const Shared<Width>& shared;

  __device__ __forceinline__ void start_scores(Scores& scores, unsigned n) const {
    shared.dout_ring.wait_full(n);
    Cores::dot_rows(scores, shared.v(), shared.dout(n));
  }

  __device__ __forceinline__ bool weigh(Scores& scores, Fragment (&weights)[4], unsigned n) const {
    shared.q_ring.wait_full(n);
    const Step& step = shared.step(n);
    std::byte* stored = step.scores;
    const bool last = step.last != 0;
#pragma unroll
    for (int i = 0; i < Scores::size; i += 2) {
      const float2 delta = query_pair(step.statistics.delta, i);
      scores.value[i] -= delta.x;
      scores.value[i + 1] -= delta.y;
    }
    shared.weights_ring.wait_full(n);
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const int offset = fragment_offset(tile_row(0) / 16, part);
      const uint4 vector = shared_at<uint4>(shared.weights(n) + offset);
      const std::uint32_t words[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 weight = unpack_bf16(words[j]);
        scores.value[part * 8 + 2 * j] *= weight.x;
        scores.value[part * 8 + 2 * j + 1] *= weight.y;
      }
      weights[part] = scores.fragment(part * 16);
      __stcs(reinterpret_cast<uint4*>(stored + offset), as_vector(weights[part]));
    }
    return last;
  }

  __device__ __forceinline__ void start_sum(Accumulator<Width>& sum, Fragment (&weights)[4],
                                            unsigned n) const {
    Cores::add_rows(sum, weights, shared.q(n));
  }

  __device__ __forceinline__ void after_scores(unsigned n) const {
    shared.dout_ring.template release<cluster>(n);
  }
  __device__ __forceinline__ void after_sum(unsigned n) const { shared.q_ring.template release<cluster>(n); }
};

template <class Cores, int Width, class Worker>
__device__ __forceinline__ void run_steps(const Worker& worker, Accumulator<Width>& sum) {
  Scores scores{};
  Fragment weights[4];
  worker.shared.keys_full.wait(0);
  for (unsigned n = 0;; ++n) {
    worker.start_scores(scores, n);
    Cores::template wait<0>(scores);
    worker.after_scores(n);
    const bool last = worker.weigh(scores, weights, n);
    worker.start_sum(sum, weights, n);
    Cores::template wait<0>(sum);
    worker.after_sum(n);
    if (last) break;
  }
}

/// Calls `visit(place, i)` for each four of this lane's sums, with their place in the buffer of partial sums.
template <int Width, class Visit>
__device__ __forceinline__ void for_each_partial(const Parameters& p, const Share& share, int worker,
                                                 Visit visit) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = tile_row(2 * half);
    if (row >= share.rows()) continue;
    const Index head = (Index{share.first_row() + row} * p.kv_heads + share.kv_head) * 2 + worker;
    float4* places = reinterpret_cast<float4*>(p.buffers.partial + head * Width) + lane_index() % 4;
#pragma unroll
    for (int j = 0; j < Width / 16; ++j) visit(places + 4 * j, 8 * j + 2 * half);
  }
}

/// Adds what earlier rounds and splits have summed, and passes the result on or stores the gradient. The
/// split that this one waits for has a lower block index, so it has started.
template <int Width>
__device__ __forceinline__ void hand_over(const Parameters& p, const Share& share, int worker,
                                          Accumulator<Width>& sum) {
  const int splits = p.buffers.splits;
  const Index counter = (Index{share.task.slot} * p.kv_heads + share.kv_head) * turns_per_block +
                        share.tile * worker_warps + warp_index() % worker_warps;
  const ::cuda::atomic_ref<std::int32_t, ::cuda::thread_scope_device> turn(p.buffers.turns[counter]);
  const int own_turn = p.round * splits + share.split;
  if (share.split > 0) {
    while (turn.load(::cuda::memory_order_acquire) != own_turn) {
    }
  }
  float* value = sum.value;
  if (share.split > 0 || !share.task.first) {
    for_each_partial<Width>(p, share, worker, [&](const float4* place, int i) {
      const float4 earlier = __ldcg(place);
      value[i] += earlier.x;
      value[i + 1] += earlier.y;
      value[i + 4] += earlier.z;
      value[i + 5] += earlier.w;
    });
  }
  if (share.split + 1 == splits && share.task.last) {
    const float scale = worker == 0 ? 1.0F : p.scale;
    (worker == 0 ? p.dv : p.dk).store(share.kv_head, share.first_row(), share.rows(), sum, {scale, scale});
    return;
  }
  for_each_partial<Width>(p, share, worker, [&](float4* place, int i) {
    __stcg(place, float4{value[i], value[i + 1], value[i + 4], value[i + 5]});
  });
  __syncwarp();
  if (share.split + 1 < splits && lane_index() == 0) turn.store(own_turn + 1, ::cuda::memory_order_release);
}

template <int Width, TensorCores cores>
__global__ void __cluster_dims__(cluster) __launch_bounds__(block_threads, 1)
    key_gradients_kernel(const __grid_constant__ Parameters p) {
  using Cores = Products<cores>;
  if constexpr (Cores::available) {
    const Share share(p);
    if (share.task.rows == 0) return;
    const Shared<Width> shared;
    if (threadIdx.x == 0) {
      shared.q_ring.init(1, cluster * worker_warps / 2);
      shared.dout_ring.init(1, cluster * worker_warps);
      shared.weights_ring.init(warpgroup_size, 1);
      shared.keys_full.init(1);
      publish_barriers();
    }
    sync_cluster();
    const int worker = worker_index();
    if (worker < 0) {
      shrink_registers<loader_registers>();
      if (threadIdx.x == 0 && !share.idle()) load(p, share, shared);
    } else {
      grow_registers<worker_registers>();
      Accumulator<Width> sum{};
      if (!share.idle()) {
        if (worker == 0) {
          run_steps<Cores>(ValueWorker<Cores, Width>{shared, p.scale * log2_e, share.rows()}, sum);
        } else {
          run_steps<Cores>(KeyWorker<Cores, Width>{shared}, sum);
        }
      }
      // Neither thread block may end while the other still signals its barriers.
      arrive_cluster();
      hand_over(p, share, worker, sum);
      wait_cluster();
    }
  }
}

}  // namespace

void key_gradients(const Call& call, const AttentionGrads& grads, const BackwardBuffers& buffers, int round) {
  const AttentionArgs& args = call.args;
  const AttentionShape& shape = call.shape;
  const Parameters parameters{.q = head_map(args.q, args.queries, shape.head_size, tile_rows),
                              .k = head_map(args.k, args.keys, shape.head_size, tile_rows),
                              .v = head_map(args.v, args.keys, shape.head_size, tile_rows),
                              .dout = head_map(grads.out, args.queries, shape.head_size, tile_rows),
                              .tasks = call.schedule.tasks + Index{round} * call.schedule.key_slots,
                              .queries = call.schedule.queries,
                              .buffers = buffers,
                              .dk = HeadMatrix::of(grads.k, shape),
                              .dv = HeadMatrix::of(grads.v, shape),
                              .first_pair = round * call.schedule.round_pairs,
                              .round = round,
                              .query_heads = static_cast<int>(shape.query_heads),
                              .kv_heads = static_cast<int>(shape.kv_heads),
                              .scale = score_scale(shape)};
  const Index blocks = call.schedule.key_slots * shape.kv_heads * buffers.splits * 2;
  with_variant(call, [&](auto width, auto cores) {
    launch(call, key_gradients_kernel<width, cores>, blocks, Shared<width>::bytes, parameters,
           "attention's key gradients");
  });
}

}  // namespace sheaf::cuda::attention
