#include <cfloat>
#include <numbers>

#include "cuda/attention/mma.cuh"

// FlashAttention (Dao et al., arXiv:2205.14135), with the warp specialisation and ping-pong scheduling of
// FlashAttention-3 (Shah et al., arXiv:2407.08608): each of two worker warpgroups has 64 queries, and one
// runs its softmax while the other has the tensor cores.

namespace sheaf::cuda::attention {
namespace {

struct Parameters {
  CUtensorMap q;
  CUtensorMap k;
  CUtensorMap v;
  QueryTasks tasks;
  HeadMatrix out;
  float* lse;
  float log2_scale;
  int window;
  const float* sinks;
  const PickedTile* picked;
  Index first_pair;  ///< of the round
  int picks;
};

template <int Width>
struct Shared {
  static constexpr int step_keys = Width > 128 ? 80 : 128;
  static constexpr unsigned stages = 2;
  using QueryTile = SharedTile<tile_rows, Width>;
  using KeyTile = SharedTile<step_keys, Width>;
  static constexpr int tile_bytes = 2 * QueryTile::bytes + 2 * stages * KeyTile::bytes;
  static constexpr int bytes = tile_bytes + Ring<1>::bytes + 2 * Ring<stages>::bytes;

  std::uint32_t base = dynamic_shared();
  Ring<1> q_ring{{base + tile_bytes}};
  Ring<stages> k_ring{{q_ring.first.address + Ring<1>::bytes}};
  Ring<stages> v_ring{{k_ring.first.address + Ring<stages>::bytes}};

  __device__ QueryTile q(int worker) const { return {base + worker * QueryTile::bytes}; }
  __device__ KeyTile k(unsigned n) const { return {q(2).base + n % stages * KeyTile::bytes}; }
  __device__ KeyTile v(unsigned n) const { return {k(n).base + stages * KeyTile::bytes}; }
};

template <int Width>
__device__ __forceinline__ void load(const Parameters& p, const Shared<Width>& shared) {
  using Memory = Shared<Width>;
  unsigned task = 0;
  unsigned n = 0;
  p.tasks.for_each([&](const QueryBlock& block, int head) {
    if (block.keys == 0) return;
    const auto load_keys = [&](auto ring, auto tile, const CUtensorMap& map, unsigned use, int key) {
      ring.wait_empty(use);
      ring.full(use).arrive_expecting(Memory::KeyTile::bytes);
      load_head(tile, map, head / p.tasks.group, block.first_key_row + key, ring.full(use));
    };
    load_keys(shared.k_ring, shared.k(n), p.k, n, 0);

    shared.q_ring.wait_empty(task);
    const Barrier full = shared.q_ring.full(task++);
    full.arrive_expecting(2 * Memory::QueryTile::bytes);
    load_head(shared.q(0), p.q, head, block.first_row, full);
    load_head(shared.q(1), p.q, head, block.first_row + tile_rows, full);

    for (int key = 0; key < block.keys; key += Memory::step_keys, ++n) {
      const int next = key + Memory::step_keys;
      if (next < block.keys) load_keys(shared.k_ring, shared.k(n + 1), p.k, n + 1, next);
      load_keys(shared.v_ring, shared.v(n), p.v, n, key);
    }
  });
}

/// Online softmax (Milakov and Gimelshein, arXiv:1805.02867) of a lane's two rows, in base 2.
struct Softmax {
  float top[2];
  float total[2] = {0.25F, 0.25F};  ///< this lane's share, of the four that hold a row
  float shrink[2] = {0, 0};

  /// Starts with the head's sink. Without any, the lowest float stands in, and the first score outweighs it.
  /// It is finite, since a window or an index may hide all of the first keys.
  __device__ __forceinline__ Softmax(const float* sinks, int head) {
    top[0] = top[1] = sinks != nullptr ? __ldg(sinks + head) * log2_e : -FLT_MAX;
  }

  /// Turns scores into weights relative to the new `top`; `shrink` brings earlier sums to it.
  template <int Cols>
  __device__ __forceinline__ void absorb(Accumulator<Cols>& scores, float scale) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float most = -INFINITY;
#pragma unroll
      for (int i = 2 * half; i < scores.size; i += 4)
        most = fmaxf(most, fmaxf(scores.value[i], scores.value[i + 1]));
      most = fmaxf(most, __shfl_xor_sync(all_lanes, most, 1));
      most = fmaxf(most, __shfl_xor_sync(all_lanes, most, 2));
      most = fmaxf(most * scale, top[half]);
      shrink[half] = fast_exp2(top[half] - most);
      top[half] = most;
      total[half] *= shrink[half];
    }
#pragma unroll
    for (int i = 0; i < scores.size; ++i) {
      scores.value[i] = fast_exp2(fmaf(scores.value[i], scale, -top[i / 2 % 2]));
      total[i / 2 % 2] += scores.value[i];
    }
  }

  template <int Width>
  __device__ __forceinline__ void rescale(Accumulator<Width>& sum) const {
    if (__all_sync(all_lanes, shrink[0] == 1.0F && shrink[1] == 1.0F)) return;
#pragma unroll
    for (int i = 0; i < sum.size; ++i) sum.value[i] *= shrink[i / 2 % 2];
  }
};

/// Hides the keys from `keys` on, past the diagonal and before the window. They count from the tile's first.
template <int Cols>
__device__ __forceinline__ void mask(Accumulator<Cols>& scores, int diagonal, int keys, int window) {
  if (uniformly(min(diagonal + 1, keys) >= Cols && diagonal + tile_rows <= window)) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int end = diagonal + tile_row(2 * half) + 1;
    const int first = end - window - scores.col(0);
    const auto count = static_cast<unsigned>(max(0, min(end, keys) - scores.col(0) - first));
    hide_columns(scores, half, [&](int key) { return static_cast<unsigned>(key - first) >= count; });
  }
}

/// What an index lets a lane's two rows see in one step, which lies within two tiles of keys.
struct PickedKeys {
  std::uint16_t bits[2][2];

  __device__ __forceinline__ void load(const Parameters& p, const QueryBlock& block, int offset, int key) {
    const PickedTile* tiles = p.picked + 2 * (block.pairs_before - p.first_pair) + key / tile_rows;
#pragma unroll
    for (int i = 0; i < 4; ++i) bits[i / 2][i % 2] = __ldg(&tiles[i % 2].of_query[offset + tile_row(i)]);
  }

  template <int Cols>
  __device__ __forceinline__ void hide_others(Accumulator<Cols>& scores, int key) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const std::uint32_t own = (bits[half][0] | std::uint32_t{bits[half][1]} << 16) >>
                                (key % tile_rows + scores.col(0)) / group_keys;
      hide_columns(scores, half, [&](int col) { return (own >> col / group_keys & 1) == 0; });
    }
  }
};

/// Makes the two workers take turns at issuing their matmuls.
template <bool enabled>
struct PingPong {
  int worker;

  __device__ __forceinline__ void take() const {
    if constexpr (enabled) sync_named(1 + worker, 2 * warpgroup_size);
  }
  __device__ __forceinline__ void pass() const {
    if constexpr (enabled) arrive_named(2 - worker, 2 * warpgroup_size);
  }
};

template <int Width>
__device__ __forceinline__ void store(const Parameters& p, int head, int first_row, int rows,
                                      const Accumulator<Width>& sum, const Softmax& softmax) {
  float inverse[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = lane_sum<4>(softmax.total[half]);
    inverse[half] = __fdividef(1.0F, total);
    const int row = tile_row(2 * half);
    if (row < rows && lane_index() % 4 == 0) {
      p.lse[Index{first_row + row} * p.tasks.heads + head] =
          (softmax.top[half] + __log2f(total)) * std::numbers::ln2_v<float>;
    }
  }
  p.out.store(head, first_row, rows, sum, {inverse[0], inverse[1]});
}

template <class Cores, bool HasIndex, int Width>
__device__ __forceinline__ void work(const Parameters& p, const Shared<Width>& shared, int worker) {
  constexpr int step_keys = Shared<Width>::step_keys;
  const PingPong<Cores::asynchronous> turns{worker};
  const auto release = [](auto ring, unsigned use) {
    Cores::asynchronous ? ring.release(use) : ring.release_by_lane(use);
  };
  const int offset = worker * tile_rows;
  if (worker == 1) turns.pass();
  unsigned task = 0;
  unsigned n = 0;
  p.tasks.for_each([&](const QueryBlock& block, int head) {
    Accumulator<Width> sum{};
    Softmax softmax(p.sinks, head);
    if (block.keys > 0) {
      Accumulator<step_keys> scores{};
      Fragment weights[step_keys / 16];
      const bool is_sparse = HasIndex && uniformly(block.is_sparse(p.picks));
      PickedKeys picked{};
      const auto start_scores = [&](int key) {
        if (is_sparse) picked.load(p, block, offset, key);
        shared.k_ring.wait_full(n);
        turns.take();
        Cores::dot_rows(scores, shared.q(worker), shared.k(n));
      };
      const auto absorb_scores = [&](int key) {
        release(shared.k_ring, n);
        if (key + step_keys >= block.keys) release(shared.q_ring, task);
        mask(scores, block.diagonal + offset - key, block.keys - key, p.window);
        if (is_sparse) picked.hide_others(scores, key);
        softmax.absorb(scores, p.log2_scale);
      };
      const auto round_weights = [&] {
#pragma unroll
        for (int col = 0; col < step_keys; col += 16) weights[col / 16] = scores.fragment(col);
        ++n;
      };
      const auto start_values = [&] {
        shared.v_ring.wait_full(n - 1);
        Cores::add_rows(sum, weights, shared.v(n - 1));
      };
      const auto finish_values = [&] {
        Cores::template wait<0>(sum);
        release(shared.v_ring, n - 1);
      };

      shared.q_ring.wait_full(task);
      start_scores(0);
      turns.pass();
      Cores::template wait<0>(scores);
      absorb_scores(0);
      round_weights();
      for (int key = step_keys; key < block.keys; key += step_keys) {
        start_scores(key);
        start_values();
        turns.pass();
        Cores::template wait<1>(scores);
        absorb_scores(key);
        Cores::finish_first(scores, shared.v_ring, n - 1);
        finish_values();
        softmax.rescale(sum);
        round_weights();
      }
      start_values();
      finish_values();
      ++task;
    }
    store(p, head, block.first_row + offset, block.rows - offset, sum, softmax);
  });
  if (worker == 0) turns.take();
}

template <int Width, Instruction instruction, bool HasIndex>
__global__ void __launch_bounds__(block_threads, 1) attend_kernel(const __grid_constant__ Parameters p) {
  if constexpr (Mma<instruction>::available) {
    const Shared<Width> shared;
    constexpr int releases = worker_warps * (Mma<instruction>::asynchronous ? 1 : warp_size);
    run_roles(
        [&] {
          shared.q_ring.init(1, releases);
          shared.k_ring.init(1, releases);
          shared.v_ring.init(1, releases);
        },
        [&] { load(p, shared); }, [&](int worker) { work<Mma<instruction>, HasIndex>(p, shared, worker); });
  }
}

}  // namespace

void attend(const Call& call, const PickedTile* picked, int round) {
  with_index_variant(call, [&](auto width, auto instruction, auto has_index) {
    using Memory = Shared<width>;
    const AttentionArgs& args = call.args;
    const Index head_size = call.shape.head_size;
    const Parameters parameters{.q = head_map(args.q, args.queries, head_size, tile_rows),
                                .k = head_map(args.k, args.keys, head_size, Memory::step_keys),
                                .v = head_map(args.v, args.keys, head_size, Memory::step_keys),
                                .tasks = QueryTasks::of(call, round),
                                .out = HeadMatrix::of(args.out, call.shape),
                                .lse = call.saved.lse,
                                .log2_scale = call.shape.softmax_scale() * log2_e,
                                .window = window_of(call.shape),
                                .sinks = args.sinks,
                                .picked = picked,
                                .first_pair = round * call.schedule.round_pairs,
                                .picks = picks_of(call.shape)};
    launch(call, attend_kernel<width, instruction, has_index>, Memory::bytes, parameters,
           "attention's forward pass");
  });
}

}  // namespace sheaf::cuda::attention
