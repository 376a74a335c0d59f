#include <limits>

#include "cuda/attention/tiles.cuh"

// The picks of a `KeyIndex`. Its blocks of keys are called groups here, since a block has 128 rows. One
// kernel scores the groups on the tensor cores, in bf16, and another finds each query's best. Both repeat
// bit for bit, so the backward pass finds the forward pass's picks.

namespace sheaf::cuda::attention {
namespace {

constexpr int warps = block_rows / 16;
constexpr int threads = warps * warp_size;
static_assert(groups_in_pair == warp_size);

/// A query block's scores, with a row for each query, and its picks.
struct BlockScores {
  QueryBlock block;
  float* first;
  int cols;
  PickedTile* picked;

  __device__ float* row(int query) const { return first + Index{query} * cols; }
};

struct Round {
  Schedule schedule;
  float* scores;
  PickedTile* picked;
  int number;
  int picks;

  /// Calls `visit(scores)` for this thread block's share of the round's sparse query blocks.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
    const int end = schedule.round_begin[number + 1];
    for (int slot = schedule.round_begin[number] + blockIdx.y; slot < end; slot += gridDim.y) {
      const QueryBlock block = schedule.sorted_queries[slot];
      const Index pair = block.pairs_before - number * schedule.round_pairs;
      if (!block.is_sparse(picks)) return;  // nor are the shorter ones
      visit(BlockScores{block, scores + pair * block_rows * groups_in_pair,
                        blocks_in(block.keys) * groups_in_pair, picked + 2 * pair});
    }
  }
};
static_assert(block_rows * groups_in_pair * sizeof(float) <= pair_bytes);

/// Two neighbouring values, or zeros from column `size` on.
__device__ __forceinline__ std::uint32_t load_pair(const Bf16* row, int col, int size) {
  return col < size ? __ldg(reinterpret_cast<const std::uint32_t*>(row + col)) : 0;
}

using KeyTile = SharedTile<128, most_index_head_size>;

/// A thread block scores one tile of groups for a query block, and each warp 16 of its queries.
__device__ __forceinline__ void score(const BlockScores& scores, const MatrixOf<Bf16>& queries,
                                      const MatrixOf<Bf16>& keys) {
  const QueryBlock& block = scores.block;
  const int first = static_cast<int>(blockIdx.x) * KeyTile::rows;
  const int groups = block.keys / group_keys - first;
  if (groups <= 0) return;

  const int size = static_cast<int>(keys.cols);
  const int depth = static_cast<int>(round_up(size, KeyTile::panel_cols));
  const KeyTile tile{dynamic_shared()};
  for (int col = lane_index() * 2; col < depth; col += 2 * warp_size) {
#pragma unroll
    for (int part = 0; part < KeyTile::rows; part += warps) {
      const int group = part + warp_index();
      const Bf16* row = keys.row(block.first_key_row / group_keys + first + min(group, groups - 1));
      shared_at<std::uint32_t>(tile.address(group, col)) = load_pair(row, col, size);
    }
  }
  __syncthreads();

  using Sums = Accumulator<KeyTile::rows>;
  const auto query = [](int i) { return warp_index() * 16 + Sums::row(i); };
  const Bf16* upper = queries.row(block.first_row + min(query(0), block.rows - 1));
  const Bf16* lower = queries.row(block.first_row + min(query(2), block.rows - 1));
  Sums total{};
  for (int head = 0; head < queries.cols; head += size) {
    Sums sums{};
    for (int panel = 0; panel < depth; panel += KeyTile::panel_cols) {
      Fragment left[KeyTile::panel_cols / 16];
#pragma unroll
      for (int i = 0; i < KeyTile::panel_cols / 4; ++i)
        left[i / 4].word[i % 4] =
            load_pair((i % 2 == 0 ? upper : lower) + head, panel + Sums::col(2 * i), size);
      const SharedTile<KeyTile::rows, KeyTile::panel_cols> right{tile.address(0, panel)};
#pragma unroll
      for (int k = 0; k < right.cols; k += 16) multiply_step<Order::k_major>(sums, left[k / 16], right, 0, k);
    }
#pragma unroll
    for (int i = 0; i < Sums::size; ++i)
      total.value[i] += fmaxf(sums.value[i], 0.0F);  // a NaN counts as zero
  }
#pragma unroll
  for (int i = 0; i < Sums::size; i += 2) {
    if (first + Sums::col(i) < scores.cols)
      *reinterpret_cast<float2*>(scores.row(query(i)) + first + Sums::col(i)) = {total.value[i],
                                                                                 total.value[i + 1]};
  }
  __syncthreads();
}

__global__ __launch_bounds__(threads, 1) void score_kernel(Round round, MatrixOf<Bf16> queries,
                                                           MatrixOf<Bf16> keys) {
  round.for_each([&](const BlockScores& scores) { score(scores, queries, keys); });
}

/// The lowest score that is picked, and how many groups with just that score are.
struct Threshold {
  std::uint32_t bits = 0;
  int ties = std::numeric_limits<int>::max();
};

/// By one warp, a byte at a time from the top. Floats from zero up are ordered as their bits.
__device__ Threshold find_threshold(const std::uint32_t* scores, int groups, int picks) {
  constexpr int digits = 256;
  constexpr int own_digits = digits / warp_size;
  __shared__ int all_counts[warps][digits];
  int* const counts = all_counts[warp_index()];
  const int highest = digits - 1 - lane_index() * own_digits;
  Threshold found{0, picks};
  for (int shift = 24; shift >= 0; shift -= 8) {
    for (int i = 0; i < own_digits; ++i) counts[highest - i] = 0;
    __syncwarp();
#pragma unroll 8
    for (int group = lane_index(); group < groups; group += warp_size) {
      const std::uint32_t digit = (scores[group] ^ found.bits) >> shift;
      if (digit < digits) atomicAdd(counts + digit, 1);
    }
    __syncwarp();
    int own = 0;
    for (int i = 0; i < own_digits; ++i) own += counts[highest - i];
    int left = found.ties - (sum_up_to_lane(own) - own);
    Threshold mine{0, 0};
    for (int i = 0; i < own_digits; left -= counts[highest - i++]) {
      if (left > 0 && left <= counts[highest - i]) mine = {static_cast<std::uint32_t>(highest - i), left};
    }
    found = {found.bits | __reduce_or_sync(all_lanes, mine.bits) << shift,
             __reduce_add_sync(all_lanes, mine.ties)};
  }
  return found;
}

/// A warp for each query. Groups that it has not finished count as picked, since the causal mask sees to
/// them.
__device__ __forceinline__ void pick(const BlockScores& scores, int picks) {
  const int query = static_cast<int>(blockIdx.x) * warps + warp_index();
  const auto* const bits = reinterpret_cast<const std::uint32_t*>(scores.row(query));
  const int finished = min(scores.block.diagonal + query + 1, scores.block.keys) / group_keys;
  Threshold threshold = finished > picks ? find_threshold(bits, finished, picks) : Threshold{};

#pragma unroll 8
  for (int pair = 0; pair < scores.cols / groups_in_pair; ++pair) {
    const int group = pair * groups_in_pair + lane_index();
    const std::uint32_t score = group < finished ? __ldg(bits + group) : ~0U;
    const unsigned ties = __ballot_sync(all_lanes, score == threshold.bits);
    const bool wins_tie = __popc(ties & ((1U << lane_index()) - 1)) < threshold.ties;
    const unsigned word =
        __ballot_sync(all_lanes, score > threshold.bits || (score == threshold.bits && wins_tie));
    threshold.ties -= __popc(ties);
    if (lane_index() < 2)
      scores.picked[2 * pair + lane_index()].of_query[query] = word >> (16 * lane_index());
  }
}

__global__ __launch_bounds__(threads) void pick_kernel(Round round) {
  round.for_each([&](const BlockScores& scores) { pick(scores, round.picks); });
}

}  // namespace

void pick_keys(const Call& call, const BackwardBuffers& buffers, int number) {
  const char* const what = "picking attention's keys";
  check(cudaFuncSetAttribute(score_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, KeyTile::bytes),
        what);
  // A round may have few of the query blocks, so the grid does not list them all.
  const auto grid = [&](Index across) {
    return dim3(across, std::min<Index>(call.schedule.query_slots,
                                        ceil_div(16 * call.context.multiprocessors, across)));
  };
  const Round round{call.schedule, reinterpret_cast<float*>(buffers.scores), buffers.picked, number,
                    picks_of(call.shape)};
  score_kernel<<<grid(ceil_div(call.args.keys.longest, group_keys * KeyTile::rows)), threads, KeyTile::bytes,
                 call.context.stream>>>(round, typed<Bf16>(call.saved.index_queries),
                                        typed<Bf16>(call.saved.index_keys));
  pick_kernel<<<grid(block_rows / warps), threads, 0, call.context.stream>>>(round);
  check(cudaGetLastError(), what);
}

}  // namespace sheaf::cuda::attention
