#include "cuda/attention/mma.cuh"

// dq = dS · k, from the dS that `key_gradients` stored. Each worker has 64 queries.

namespace sheaf::cuda::attention {
namespace {

struct Parameters {
  CUtensorMap k;
  QueryTasks tasks;
  HeadMatrix dq;
  const std::byte* scores;
  Index first_pair;  ///< of the round
  float scale;
};

template <int Width>
struct Shared {
  static constexpr unsigned stages = Width > 128 ? 4 : 6;
  using Tile = SharedTile<tile_rows, Width>;
  static constexpr int stage_bytes = Tile::bytes + 2 * score_tile_bytes;
  static constexpr int bytes = stages * stage_bytes + Ring<stages>::bytes;

  std::uint32_t base = dynamic_shared();
  Ring<stages> ring{{base + stages * stage_bytes}};

  __device__ Tile k(unsigned n) const { return {base + n % stages * stage_bytes}; }
  __device__ std::uint32_t scores(unsigned n, int worker) const {
    return k(n).base + Tile::bytes + worker * score_tile_bytes;
  }
};

template <int Width>
__device__ __forceinline__ void load(const Parameters& p, const Shared<Width>& shared) {
  unsigned n = 0;
  p.tasks.for_each([&](const QueryBlock& block, int head) {
    const std::byte* scores = p.scores + scores_offset(block, head, p.tasks.heads, p.first_pair);
    for (int key = 0; key < block.keys; key += tile_rows, ++n, scores += 2 * score_tile_bytes) {
      shared.ring.wait_empty(n);
      const Barrier full = shared.ring.full(n);
      const int first = block.sees(0, key) ? 0 : 1;
      const int score_bytes = (tiles_in(block.rows) - first) * score_tile_bytes;
      full.arrive_expecting(score_bytes + Shared<Width>::Tile::bytes);
      load_bytes_once(shared.scores(n, first), scores + first * score_tile_bytes, score_bytes, full);
      load_head(shared.k(n), p.k, head / p.tasks.group, block.first_key_row + key, full);
    }
  });
}

__device__ __forceinline__ std::uint32_t transpose_quarter(std::uint32_t word) {
  std::uint32_t transposed;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(word));
  return transposed;
}

template <class Cores, int Width>
__device__ __forceinline__ void work(const Parameters& p, const Shared<Width>& shared, int worker) {
  const int offset = worker * tile_rows;

  unsigned n = 0;
  p.tasks.for_each([&](const QueryBlock& block, int head) {
    Accumulator<Width> sum{};
    for (int key = 0; key < block.keys; key += tile_rows, ++n) {
      shared.ring.wait_full(n);
      if (uniformly(block.sees(worker, key))) {
        Fragment weights[4];
#pragma unroll
        for (int step = 0; step < 4; ++step) {
          const uint4 stored =
              shared_at<uint4>(shared.scores(n, worker) + fragment_offset(step, warp_row() / 16));
          weights[step] = {{transpose_quarter(stored.x), transpose_quarter(stored.z),
                            transpose_quarter(stored.y), transpose_quarter(stored.w)}};
        }
        Cores::add_rows(sum, weights, shared.k(n));
        Cores::template wait<0>(sum);
      }
      shared.ring.release_by_lane(n);
    }
    p.dq.store(head, block.first_row + offset, block.rows - offset, sum, {p.scale, p.scale});
  });
}

template <int Width, Instruction instruction>
__global__ void __launch_bounds__(block_threads, 1)
    query_gradients_kernel(const __grid_constant__ Parameters p) {
  if constexpr (Mma<instruction>::available) {
    const Shared<Width> shared;
    run_roles([&] { shared.ring.init(1, worker_warps * warp_size); }, [&] { load(p, shared); },
              [&](int worker) { work<Mma<instruction>>(p, shared, worker); });
  }
}

}  // namespace

void query_gradients(const Call& call, const AttentionGrads& grads, const BackwardBuffers& buffers,
                     int round) {
  const Parameters parameters{.k = head_map(call.args.k, call.args.keys, call.shape.head_size, tile_rows),
                              .tasks = QueryTasks::of(call, round),
                              .dq = HeadMatrix::of(grads.q, call.shape),
                              .scores = buffers.scores,
                              .first_pair = round * call.schedule.round_pairs,
                              .scale = call.shape.softmax_scale()};
  with_variant(call, [&](auto width, auto instruction) {
    launch(call, query_gradients_kernel<width, instruction>, Shared<width>::bytes, parameters,
           "attention's query gradients");
  });
}

}  // namespace sheaf::cuda::attention
