#pragma once

#include "core/scalar.hpp"

namespace sheaf {

/// Qwen4's sparse attention. A document's keys form blocks. A query scores each finished block by
/// Σ ReLU(index query · the block's index key) over the index's heads, and sees the best `picks` of them and
/// the unfinished one. Among equal scores the earlier block wins.
struct KeyIndex {
  Index heads = 0;  ///< 0 for dense attention
  Index head_size = 0;
  Index block = 0;  ///< keys in one
  Index picks = 0;

  /// Whether any query of so long a document leaves a block out.
  bool matters(Index length) const { return heads > 0 && length / block > picks; }
  /// The row of the index keys that belongs to a document's first block. No two documents share one.
  SHEAF_INLINE Index first_block(Index first_row) const { return first_row / block; }
  bool operator==(const KeyIndex&) const = default;
};

}  // namespace sheaf
