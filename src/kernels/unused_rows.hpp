#pragma once

#include "core/device.hpp"
#include "core/matrix.hpp"
#include "core/pieces.hpp"

namespace sheaf {

/// Writes zeros to the rows that no piece holds.
void clear_unused_rows(const Device& device, const PieceTable& table, const Matrix& matrix);

}  // namespace sheaf
