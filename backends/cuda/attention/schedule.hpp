#pragma once

#include <algorithm>
#include <cstdint>

#include "backend/attention.hpp"
#include "cuda/gpu.hpp"

// The kernels' work lists, which are built on the device from the piece tables.
//
// Queries and keys are cut into blocks of two tiles of 64 rows. The backward pass keeps the gradient of the
// scores, in bf16, for each pair of blocks that is not masked. To bound that memory it runs in rounds, each
// of which takes the next query blocks whose pairs fit.

namespace sheaf::cuda::attention {

inline constexpr int tile_rows = 64;
inline constexpr int block_rows = 2 * tile_rows;

SHEAF_INLINE constexpr int blocks_in(int rows) { return (rows + block_rows - 1) / block_rows; }

SHEAF_INLINE constexpr int tiles_in(int rows) { return (rows + tile_rows - 1) / tile_rows; }

// Upper bounds for a table of these rows and slots.
constexpr Index block_slots(Index rows, Index slots) { return rows / block_rows + slots; }
constexpr Index tile_slots(Index rows, Index slots) { return rows / tile_rows + slots; }

/// How many keys a query sees at most.
inline int window_of(const AttentionShape& shape) {
  constexpr Index all = Index{1} << 30;
  return static_cast<int>(shape.causal && shape.window > 0 ? std::min(shape.window, all) : all);
}

/// The keys in a block of a `KeyIndex`: the one size that the kernels take.
inline constexpr int group_keys = 4;

inline int picks_of(const AttentionShape& shape) { return static_cast<int>(shape.index.picks); }

/// Row `i` sees the keys up to `diagonal + i`, within its window and fewer than `keys`. They count from
/// `first_key_row`, which leaves out the document's whole blocks that no row's window reaches.
struct alignas(16) QueryBlock {
  std::int32_t first_row;
  std::int32_t rows;
  std::int32_t diagonal;
  std::int32_t keys;
  std::int32_t first_key_row;
  std::int32_t document;
  Index pairs_before;  ///< counted only with `Schedule::keys`

  /// Whether one of the block's two tiles has a row that sees `key`, which is below `keys`.
  SHEAF_INLINE bool sees(int tile, int key) const {
    return tile * tile_rows < rows && key < diagonal + (tile + 1) * tile_rows;
  }

  /// Whether an index with so many picks hides any keys from the block.
  SHEAF_INLINE bool is_sparse(int picks) const { return keys / group_keys > picks; }
};

/// A tile of keys and the query blocks that see it: all of them, or those of one round.
struct alignas(16) KeyTask {
  std::int32_t first_row;
  std::int32_t rows;
  std::int32_t first_query;
  std::int32_t end_query;
  std::int32_t slot;  ///< in `Schedule::keys`
  bool first;         ///< no earlier round has added to its gradients
  bool last;
};

/// The key tasks are listed for so many rounds at a time. For all, they would grow with the square of the
/// rows.
inline constexpr int listed_rounds = 16;

struct Schedule {
  int query_slots = 0;
  int key_slots = 0;
  int rounds = 1;

  Index round_pairs = 0;  ///< a query block is in round `pairs_before / round_pairs`

  QueryBlock* queries = nullptr;         ///< [query_slots] by document and position
  QueryBlock* sorted_queries = nullptr;  ///< the same, the longest first within each round
  std::int32_t* round_begin = nullptr;   ///< [rounds + 1] the first query block; the last entry counts them
  KeyTask* keys = nullptr;               ///< [key_slots]
  std::int32_t* key_count = nullptr;
  KeyTask* tasks = nullptr;             ///< [listed_rounds][key_slots] roughly the longest first
  std::int32_t* task_counts = nullptr;  ///< [listed_rounds]
};

/// Fills `schedule`. Without `schedule.keys` it lists only the queries, and has one round.
void build_schedule(const Context& context, const Schedule& schedule, const PieceTable& queries,
                    const PieceTable& keys, const AttentionShape& shape);
/// Call it before each round's key tasks run.
void list_tasks(const Context& context, const Schedule& schedule, int round);

}  // namespace sheaf::cuda::attention
