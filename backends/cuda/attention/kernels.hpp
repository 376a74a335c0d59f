#pragma once

#include <cstdint>
#include <initializer_list>

#include "backend/attention.hpp"
#include "cuda/attention/schedule.hpp"

// The backward pass of FlashAttention-2 (Dao, arXiv:2307.08691). With P = softmax(S) and S = scale × q · kᵀ:
//
//   δ = Σ dout ∘ out for each row          `gather_statistics`
//   dS = P ∘ (dout · vᵀ − δ)               `key_gradients`, which stores dS
//   dv = Pᵀ · dout,  dk = dSᵀ · q          `key_gradients`
//   dq = dS · k                            `query_gradients`
//
// The paper adds to dq with atomics. Here every sum has one owner and a fixed order, so results repeat. For
// that dS passes through memory, at 4 bytes a score; recomputing it would add two matmuls to these five.

namespace sheaf::cuda::attention {

/// What an index lets a query block see of a tile of keys: a bit for each group of them.
struct alignas(16) PickedTile {
  std::uint16_t of_query[block_rows];
};

/// What the forward pass leaves.
struct Saved {
  float* lse = nullptr;  ///< [query rows][query heads] log-sum-exp of S and the sink
  // The index's inputs in bf16. The picks would grow with the square of the rows, so each pass finds its own.
  Matrix index_queries;
  Matrix index_keys;
};

/// What every kernel of a call needs.
struct Call {
  const Context& context;
  const AttentionShape& shape;
  const AttentionArgs& args;
  Schedule schedule;
  Saved saved;
};

inline constexpr int groups_in_pair = block_rows / group_keys;
inline constexpr int most_index_head_size = 256;

/// What a backward step needs of each row in a tile of queries.
struct TileStatistics {
  float log2_lse[tile_rows];  ///< infinite past the piece's end, which makes P zero there
  float delta[tile_rows];
};

/// dS for one head and a pair of blocks, as [key tile][query tile].
inline constexpr int score_tile_bytes = tile_rows * tile_rows * 2;
inline constexpr int pair_bytes = 4 * score_tile_bytes;

inline constexpr int worker_warps = 8;

struct BackwardBuffers {
  TileStatistics* statistics = nullptr;  ///< [query block][query head][tile]
  std::byte* scores = nullptr;           ///< one round's pairs, as [query block][query head][key block]
  /// One round's [pair][key tile], written only for the query blocks that are sparse. Null without an index.
  PickedTile* picked = nullptr;
  /// The query heads of one KV head are dealt to this many jobs, which add their shares in turn.
  int splits = 1;
  // Counters, zero at the start.
  std::int32_t* tickets = nullptr;  ///< [round]
  std::int32_t* turns = nullptr;    ///< [key tile][KV head][worker warp]
  float* partial = nullptr;  ///< [key row][KV head][dv, dk][padded head size] between splits and rounds
};

/// The kernels are compiled for these sizes, and fill a smaller head up with zeros.
constexpr int padded_head_size(Index head_size) { return static_cast<int>(round_up(head_size, 64)); }

struct TableRows {
  PieceTable table;
  Matrix matrix;
};

/// For up to three matrices, in one launch.
void zero_unused_rows(const Context& context, std::initializer_list<TableRows> matrices);

/// Writes `buffers.picked`. The index's scores pass through `buffers.scores`.
void pick_keys(const Call& call, const BackwardBuffers& buffers, int number);
void attend(const Call& call, const PickedTile* picked = nullptr, int round = 0);

/// Also writes the sinks' gradient, −δ × exp(sink − lse), in the rows that are used.
void gather_statistics(const Call& call, const AttentionGrads& grads, const BackwardBuffers& buffers);
void key_gradients(const Call& call, const AttentionGrads& grads, const BackwardBuffers& buffers, int round);
void query_gradients(const Call& call, const AttentionGrads& grads, const BackwardBuffers& buffers,
                     int round);

}  // namespace sheaf::cuda::attention
