#include <cuda/atomic>

#include "cuda/attention/key_jobs.cuh"
#include "cuda/attention/mma.cuh"

// dk, dv and dS. At head size 256 the two gradients of 64 keys fill half the registers, so a task is one tile
// of keys, and the workers differ:
//
//   value worker:  Pᵀ = exp(Sᵀ − lse)              dv += Pᵀ · dout
//   key worker:    dSᵀ = Pᵀ ∘ (v · doutᵀ − δ)      dk += dSᵀ · q
//
// Only P passes between them, and each does its arithmetic while the other has the tensor cores. They hold k
// and v in registers, since reading those too from shared memory at every step would exhaust its bandwidth.

namespace sheaf::cuda::attention {
namespace keys {
namespace {

using Scores = Accumulator<tile_rows>;

/// The values of the two queries that `Scores::value[i]` and the next belong to.
__device__ __forceinline__ float2 query_pair(const float* values, int i) {
  return *reinterpret_cast<const float2*>(values + Scores::col(i));
}

/// Masks the keys that an index has not picked.
__device__ __forceinline__ void hide_unpicked(const Step& step, Scores& scores) {
  const auto* pairs = reinterpret_cast<const std::uint32_t*>(step.picked + Scores::col(0));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const std::uint32_t own = 1U << tile_row(2 * half) / group_keys;
    hide_columns(scores, half, [&](int query) { return (pairs[query / 2] & own << query % 2 * 16) == 0; });
  }
}

/// From Sᵀ to Pᵀ.
__device__ __forceinline__ void find_weights(const Step& step, float log2_scale, unsigned window,
                                             Scores& scores) {
  if (uniformly(step.masked)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = tile_row(2 * half);
      const int first_query = (key < step.keys ? key + step.shift : tile_rows) - Scores::col(0);
      hide_columns(scores, half,
                   [&](int query) { return static_cast<unsigned>(query - first_query) >= window; });
    }
  }
#pragma unroll
  for (int i = 0; i < Scores::size; i += 2) {
    const float2 log2_lse = query_pair(step.statistics.log2_lse, i);
    scores.value[i] = fast_exp2(fmaf(scores.value[i], log2_scale, -log2_lse.x));
    scores.value[i + 1] = fast_exp2(fmaf(scores.value[i + 1], log2_scale, -log2_lse.y));
  }
}

/// From dPᵀ to dSᵀ, with the value worker's Pᵀ number `m`.
template <int Width>
__device__ __forceinline__ void find_score_grads(const Step& step, const Shared<Width>& shared, unsigned m,
                                                 Scores& scores) {
#pragma unroll
  for (int i = 0; i < Scores::size; i += 2) {
    const float2 delta = query_pair(step.statistics.delta, i);
    scores.value[i] -= delta.x;
    scores.value[i + 1] -= delta.y;
  }
  shared.weights_ring.wait_full(m);
#pragma unroll
  for (int part = 0; part < 4; ++part) {
    const uint4 vector = shared.weights(m, fragment_offset(warp_row() / 16, part));
    const std::uint32_t words[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float2 weight = unpack_bf16(words[j]);
      scores.value[part * 8 + 2 * j] *= weight.x;
      scores.value[part * 8 + 2 * j + 1] *= weight.y;
    }
  }
}

/// Rounds Pᵀ or dSᵀ to bf16, and calls `store(offset, vector)` for this lane's share.
template <class Store>
__device__ __forceinline__ void round_and_store(const Scores& scores, Fragment (&rounded)[4], Store store) {
#pragma unroll
  for (int part = 0; part < 4; ++part) {
    rounded[part] = scores.fragment(part * 16);
    const auto& word = rounded[part].word;
    store(fragment_offset(warp_row() / 16, part), uint4{word[0], word[1], word[2], word[3]});
  }
}

/// Calls `visit(place, i)` for each four of this lane's sums, with their place in the buffer of partial sums.
template <int Width, class Visit>
__device__ __forceinline__ void for_each_partial(const Parameters& p, const Job& job, int worker,
                                                 Visit visit) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = tile_row(2 * half);
    if (row >= job.task.rows) continue;
    const Index head = (Index{job.task.first_row + row} * p.kv_heads + job.kv_head) * 2 + worker;
    float4* places = reinterpret_cast<float4*>(p.buffers.partial + head * Width) + lane_index() % 4;
#pragma unroll
    for (int j = 0; j < Width / 16; ++j) visit(places + 4 * j, 8 * j + 2 * half);
  }
}

/// Adds what earlier rounds and splits have summed, and passes the result on or stores the gradient. The
/// split that this one waits for had an earlier ticket, so it is running.
template <int Width>
__device__ __forceinline__ void hand_over(const Parameters& p, const Job& job, int worker,
                                          Accumulator<Width>& sum) {
  const int splits = p.buffers.splits;
  const Index counter =
      (Index{job.task.slot} * p.kv_heads + job.kv_head) * worker_warps + warp_index() % worker_warps;
  const ::cuda::atomic_ref<std::int32_t, ::cuda::thread_scope_device> turn(p.buffers.turns[counter]);
  const int own_turn = p.round * splits + job.split;
  if (job.split > 0) {
    while (uniformly(turn.load(::cuda::memory_order_acquire) != own_turn)) {
    }
  }
  float* value = sum.value;
  if (job.split > 0 || !job.task.first) {
    for_each_partial<Width>(p, job, worker, [&](const float4* place, int i) {
      const float4 earlier = __ldcg(place);
      value[i] += earlier.x;
      value[i + 1] += earlier.y;
      value[i + 4] += earlier.z;
      value[i + 5] += earlier.w;
    });
  }
  __syncwarp();
  if (uniformly(job.split + 1 == splits && job.task.last)) {
    const float scale = worker == value_worker ? 1.0F : p.scale;
    (worker == value_worker ? p.dv : p.dk)
        .store(job.kv_head, job.task.first_row, job.task.rows, sum, {scale, scale});
    return;
  }
  for_each_partial<Width>(p, job, worker, [&](float4* place, int i) {
    __stcg(place, float4{value[i], value[i + 1], value[i + 4], value[i + 5]});
  });
  __syncwarp();
  if (job.split + 1 < splits && lane_index() == 0) turn.store(own_turn + 1, ::cuda::memory_order_release);
  __syncwarp();
}

/// Moves k or v out of the ring.
template <int Width, int Steps>
__device__ __forceinline__ void take_keys(const Shared<Width>& shared, unsigned n, int worker,
                                          Fragment (&held)[Steps]) {
  const auto fragment = [&](int col) {
    return load_fragment<Order::k_major>(shared.tile(n, worker), warp_row(), col);
  };
#pragma unroll
  for (int i = 0; i < Steps; ++i) held[i] = fragment(i * 16);
  if constexpr (Steps * 16 < Width) {
#pragma unroll
    for (int col = Steps * 16; col < Width; col += 16) {
      store_fragment(shared.rest(worker), warp_row(), col - Steps * 16, fragment(col));
    }
    publish_shared();
    sync_named(1 + worker, warpgroup_size);
  }
}

template <class Cores, int worker, bool HasIndex, int Width>
__device__ __forceinline__ void work(const Parameters& p, const Shared<Width>& shared) {
  unsigned n = 0;
  for (unsigned j = 0;; ++j) {
    shared.ring.wait_full(n);
    if (uniformly(shared.job(j).task.rows == 0)) return;
    Fragment held[Shared<Width>::held_cols / 16];
    take_keys(shared, n, worker, held);
    shared.ring.release_by_lane(n++);

    Accumulator<Width> sum{};
    bool last = uniformly(shared.job(j).idle());
    Fragment weights[4];
    const auto start_sum = [&](unsigned use) { Cores::add_rows(sum, weights, shared.tile(use, 1 - worker)); };
    const auto finish_sum = [&](unsigned use) {
      Cores::template wait<0>(sum);
      shared.ring.release_by_lane(use);
    };
    // Finds the weights of step `n`. With `overlap`, the sum of the step before runs meanwhile.
    const auto weigh = [&](auto overlap) {
      const unsigned m = n - j - 1;  // counts steps alone
      const Step& step = shared.step(n);
      shared.ring.wait_full(n);
      Scores scores;
      Cores::dot_rows(scores, held, shared.rest(worker), shared.tile(n, worker));
      if (overlap) start_sum(n - 1);
      last = uniformly(step.last);
      std::byte* const stored = step.scores;
      if (worker == value_worker) shared.weights_ring.wait_empty(m);
      Cores::template wait<overlap ? 1 : 0>(scores);
      if (worker == value_worker) {
        if (HasIndex && uniformly(step.sparse)) hide_unpicked(step, scores);
        find_weights(step, p.log2_scale, p.window, scores);
        if (overlap) Cores::finish_first(scores, shared.ring, n);
        if (overlap) finish_sum(n - 1);
        round_and_store(scores, weights,
                        [&](int offset, uint4 vector) { shared.weights(m, offset) = vector; });
        shared.weights_ring.full(m).arrive();
      } else {
        find_score_grads(step, shared, m, scores);
        if (overlap) finish_sum(n - 1);
        round_and_store(scores, weights, [&](int offset, uint4 vector) {
          __stcs(reinterpret_cast<uint4*>(stored + offset), vector);
        });
        shared.weights_ring.release_by_lane(m);
      }
      ++n;
    };
    while (!last) {
      weigh(std::false_type{});
      // With small heads the arithmetic takes longest, and there are registers for the overlap.
      if constexpr (Cores::asynchronous && Width <= 128) {
        while (!last) weigh(std::true_type{});
      }
      start_sum(n - 1);
      finish_sum(n - 1);
    }
    hand_over(p, shared.job(j), worker, sum);
  }
}

template <int Width, Instruction instruction, bool HasIndex>
__global__ void __launch_bounds__(block_threads, 1)
    key_gradients_kernel(const __grid_constant__ Parameters p) {
  using Cores = Mma<instruction>;
  if constexpr (Cores::available) {
    const Shared<Width> shared;
    run_roles(
        [&] {
          shared.ring.init(1, worker_warps * warp_size);
          shared.weights_ring.init(warpgroup_size, warpgroup_size);
        },
        [&] { load<HasIndex>(p, shared); },
        [&](int worker) {
          if (worker == value_worker) {
            work<Cores, value_worker, HasIndex>(p, shared);
          } else {
            work<Cores, key_worker, HasIndex>(p, shared);
          }
        });
  }
}

}  // namespace
}  // namespace keys

void key_gradients(const Call& call, const AttentionGrads& grads, const BackwardBuffers& buffers, int round) {
  const AttentionArgs& args = call.args;
  const AttentionShape& shape = call.shape;
  const keys::Parameters parameters{
      .q = head_map(args.q, args.queries, shape.head_size, tile_rows),
      .k = head_map(args.k, args.keys, shape.head_size, tile_rows),
      .v = head_map(args.v, args.keys, shape.head_size, tile_rows),
      .dout = head_map(grads.out, args.queries, shape.head_size, tile_rows),
      .tasks = call.schedule.tasks + Index{round % listed_rounds} * call.schedule.key_slots,
      .task_count = call.schedule.task_counts + round % listed_rounds,
      .queries = call.schedule.queries,
      .buffers = buffers,
      .dk = HeadMatrix::of(grads.k, shape),
      .dv = HeadMatrix::of(grads.v, shape),
      .first_pair = round * call.schedule.round_pairs,
      .round = round,
      .query_heads = static_cast<int>(shape.query_heads),
      .kv_heads = static_cast<int>(shape.kv_heads),
      .scale = shape.softmax_scale(),
      .log2_scale = shape.softmax_scale() * log2_e,
      .window = window_of(shape),
      .picks = picks_of(shape)};
  with_index_variant(call, [&](auto width, auto instruction, auto has_index) {
    launch(call, keys::key_gradients_kernel<width, instruction, has_index>, keys::Shared<width>::bytes,
           parameters, "attention's key gradients");
  });
}

}  // namespace sheaf::cuda::attention
