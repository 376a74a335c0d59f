#pragma once

#include "core/pieces.hpp"

namespace sheaf {

/// The rows in use: the first `count`, or those that a table's pieces hold.
struct UsedRows {
  Index count;
  const std::int32_t* piece_of_row = nullptr;

  UsedRows(Index rows = 0) : count(rows) {}
  UsedRows(const PieceTable& table) : count(table.rows), piece_of_row(table.piece_of_row) {}
};

}  // namespace sheaf
