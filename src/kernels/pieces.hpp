#pragma once

#include "core/arena.hpp"
#include "core/device.hpp"
#include "core/pieces.hpp"

namespace sheaf {

/// Takes a table's arrays from `arena`. A caller may lower `rows` afterwards.
PieceTable lay_out_table(Arena& arena, Index slots, Index rows, Index longest);

/// Fills in everything that follows from `table.pieces`.
void index_pieces(const Device& device, const PieceTable& table);

}  // namespace sheaf
