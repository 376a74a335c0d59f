#pragma once

#include "core/arena.hpp"
#include "core/device.hpp"
#include "core/pieces.hpp"

namespace sheaf {

/// How context parallelism cuts the rows of a pass.
///
/// Each document, padded to the alignment, becomes 2 × ranks chunks, and rank r takes chunks r and
/// 2 × ranks - 1 - r, which evens out causal attention. Rows that do not divide are dealt round the ranks,
/// carrying on from one document to the next, so no rank has more than ⌈rows / ranks⌉.
struct Zigzag {
  PieceTable whole;  ///< every document of the pass
  PieceTable own;    ///< this rank's two pieces of each
  std::int32_t rank = 0;
  std::int32_t ranks = 1;
  std::int32_t alignment = 1;

  // Between the rows of `whole` and those of all ranks, one rank after the other. -1 for an unused row.
  std::int32_t* home = nullptr;           ///< [whole.rows]
  std::int32_t* origin = nullptr;         ///< [ranks × own.rows]
  std::int32_t* padded_before = nullptr;  ///< [whole.slots] padded rows in earlier documents
  std::int32_t* odd_before = nullptr;     ///< [whole.slots] those of them that were dealt

  /// The row of `whole` for each own row; null on one rank, where they are the same.
  const std::int32_t* own_origin() const { return ranks > 1 ? origin + rank * own.rows : nullptr; }

  /// The own row that holds a row of `whole`, or -1.
  SHEAF_INLINE Index own_row(Index whole_row) const {
    const Index row = ranks > 1 ? home[whole_row] - rank * own.rows : whole_row;
    return row >= 0 && row < own.rows ? row : -1;
  }
};

/// `own_rows` is at least ⌈whole.rows / ranks⌉. A caller may lower both row counts afterwards.
Zigzag lay_out_zigzag(Arena& arena, const PieceTable& whole, Index own_rows, Index rank, Index ranks,
                      Index alignment);

/// Fills in both tables and the maps from `whole.pieces`.
void cut_zigzag(const Device& device, const Zigzag& zigzag);

/// to[i] = from[map[i]], or `missing` where the map is negative.
void gather_integers(const Device& device, const std::int32_t* from, const std::int32_t* map, Index count,
                     std::int32_t missing, std::int32_t* to);

}  // namespace sheaf
