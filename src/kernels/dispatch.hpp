#pragma once

#include "core/arena.hpp"
#include "core/device.hpp"
#include "core/dispatch.hpp"
#include "core/pieces.hpp"

namespace sheaf {

/// Each row's experts, all different, and its routing weights. Unused rows are not read, and a negative
/// expert is no choice.
struct Choices {
  std::int32_t* expert = nullptr;  ///< [rows, top_k]
  float* prob = nullptr;           ///< [rows, top_k]
};

/// A histogram of the rows by chunk and expert. It gives the offsets that sort them, and the load of any run
/// of pieces.
struct ExpertTally {
  Index experts = 0;
  Index top_k = 0;
  Index chunks = 0;                  ///< the table's chunk slots, and one for the totals
  std::uint64_t* members = nullptr;  ///< [chunks, experts]: a bit for each row of the chunk
  std::int32_t* before = nullptr;    ///< [chunks, experts]: rows in all earlier chunks
};

/// A range of the choices in their sorted order, for a dispatch that may not have slots for them all.
struct SlotWindow {
  Index first = 0;
  Index count = 0;
  std::int32_t* earlier = nullptr;  ///< [experts + 1], written: the choices of all lower experts
};

/// In place of a table, for rows that are all in use.
inline PieceTable plain_rows(Index rows) { return {.slots = 1, .rows = rows}; }

ExpertTally lay_out_tally(Arena& arena, const PieceTable& table, Index experts, Index top_k);
/// With slots for all choices, or for a window of so many.
Dispatch lay_out_dispatch(Arena& arena, Index rows, Index experts, Index top_k, Index alignment,
                          Index window = 0);

void tally_experts(const Device& device, const PieceTable& table, const Choices& choices,
                   const ExpertTally& tally);

/// A stable counting sort of the choices by expert.
void build_dispatch(const Device& device, const PieceTable& table, const Choices& choices,
                    const ExpertTally& tally, const Dispatch& dispatch, const SlotWindow& window = {});

}  // namespace sheaf
