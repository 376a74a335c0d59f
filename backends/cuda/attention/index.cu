#include <limits>

#include "cuda/attention/tiles.cuh"

// The picks of a `KeyIndex`. Its blocks of keys are called groups here, since a block has 128 rows. One
// kernel scores the groups on the tensor cores, in bf16, and another finds each query's best. The scores pass
// through memory, so they take rounds as the backward pass does.

namespace sheaf::cuda::attention {
namespace {

constexpr int warps = block_rows / 16;
constexpr int threads = warps * warp_size;
static_assert(groups_in_pair == warp_size);

/// A query block's scores, with a row for each query.
struct BlockScores {
  QueryBlock block;
  float* first;
  int cols;

  __device__ float* row(int query) const { return first + Index{query} * cols; }
};

struct Round {
  Schedule schedule;
  IndexBuffers buffers;
  int number;
  int picks;

  /// Without columns if the block is in another round, or sees all its keys.
  __device__ BlockScores scores_of(int slot) const {
    if (slot >= schedule.round_begin[schedule.rounds]) return {};
    const QueryBlock block = schedule.queries[slot];
    const Index pair = block.pairs_before - number * buffers.round_pairs;
    if (pair < 0 || pair >= buffers.round_pairs || !block.is_sparse(picks)) return {};
    return {block, buffers.scores + pair * block_rows * groups_in_pair,
            blocks_in(block.keys) * groups_in_pair};
  }
};

/// Two neighbouring values in bf16, or zeros from column `size` on.
__device__ __forceinline__ std::uint32_t load_pair(const float* row, int col, int size) {
  const float2 pair = col < size ? __ldg(reinterpret_cast<const float2*>(row + col)) : float2{};
  return pack_bf16(pair.x, pair.y);
}

using KeyTile = SharedTile<128, most_index_head_size>;

/// A thread block scores one tile of groups for a query block, and each warp 16 of its queries.
__global__ __launch_bounds__(threads, 1) void score_kernel(Round round, int tiles, MatrixOf<float> queries,
                                                           MatrixOf<float> keys) {
  const BlockScores scores = round.scores_of(static_cast<int>(blockIdx.x) / tiles);
  const QueryBlock& block = scores.block;
  const int first = static_cast<int>(blockIdx.x) % tiles * KeyTile::rows;
  const int groups = block.keys / group_keys - first;
  if (scores.cols == 0 || groups <= 0) return;

  const int size = static_cast<int>(keys.cols);
  const int depth = static_cast<int>(round_up(size, KeyTile::panel_cols));
  const KeyTile tile{dynamic_shared()};
  for (int col = lane_index() * 2; col < depth; col += 2 * warp_size) {
#pragma unroll
    for (int part = 0; part < KeyTile::rows; part += warps) {
      const int group = part + warp_index();
      const float* row = keys.row(block.first_key_row / group_keys + first + min(group, groups - 1));
      shared_at<std::uint32_t>(tile.address(group, col)) = load_pair(row, col, size);
    }
  }
  __syncthreads();

  using Sums = Accumulator<KeyTile::rows>;
  const auto query = [](int i) { return warp_index() * 16 + Sums::row(i); };
  const float* upper = queries.row(block.first_row + min(query(0), block.rows - 1));
  const float* lower = queries.row(block.first_row + min(query(2), block.rows - 1));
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
__global__ __launch_bounds__(threads) void pick_kernel(Round round, PickedTile* picked) {
  const int task = static_cast<int>(blockIdx.x) * warps + warp_index();
  const BlockScores scores = round.scores_of(task / block_rows);
  if (scores.cols == 0) return;
  const int query = task % block_rows;
  const auto* const bits = reinterpret_cast<const std::uint32_t*>(scores.row(query));
  const int finished = min(scores.block.diagonal + query + 1, scores.block.keys) / group_keys;
  Threshold threshold = finished > round.picks ? find_threshold(bits, finished, round.picks) : Threshold{};

  PickedTile* const tiles = picked + 2 * scores.block.pairs_before;
#pragma unroll 8
  for (int pair = 0; pair < scores.cols / groups_in_pair; ++pair) {
    const int group = pair * groups_in_pair + lane_index();
    const std::uint32_t score = group < finished ? __ldg(bits + group) : ~0U;
    const unsigned ties = __ballot_sync(all_lanes, score == threshold.bits);
    const bool wins_tie = __popc(ties & ((1U << lane_index()) - 1)) < threshold.ties;
    const unsigned word =
        __ballot_sync(all_lanes, score > threshold.bits || (score == threshold.bits && wins_tie));
    threshold.ties -= __popc(ties);
    if (lane_index() < 2) tiles[2 * pair + lane_index()].of_query[query] = word >> (16 * lane_index());
  }
}

}  // namespace

void pick_keys(const Call& call, const IndexBuffers& buffers) {
  const AttentionArgs& args = call.args;
  require_aligned(args.index_queries, "the index's queries");
  require_aligned(args.index_keys, "the index's keys");
  const char* const what = "picking attention's keys";
  check(cudaFuncSetAttribute(score_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, KeyTile::bytes),
        what);
  const int slots = call.schedule.query_slots;
  const auto tiles = static_cast<int>(ceil_div(args.keys.longest, group_keys * KeyTile::rows));
  for (int number = 0; number < buffers.rounds; ++number) {
    const Round round{call.schedule, buffers, number, picks_of(call.shape)};
    score_kernel<<<slots * tiles, threads, KeyTile::bytes, call.context.stream>>>(
        round, tiles, typed<float>(args.index_queries), typed<float>(args.index_keys));
    pick_kernel<<<slots * block_rows / warps, threads, 0, call.context.stream>>>(round, call.saved.picked);
  }
  check(cudaGetLastError(), what);
}

}  // namespace sheaf::cuda::attention
