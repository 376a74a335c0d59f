#pragma once

#include "core/device.hpp"
#include "core/key_index.hpp"
#include "core/matrix.hpp"
#include "core/pieces.hpp"

namespace sheaf {

/// For each finished block of `table`'s whole documents, writes the mean of its rows of `keys` and the first
/// one's `angles`, in the row that `index` gives it. All are fp32, and the other rows become zero.
void pool_blocks(const Device& device, const PieceTable& table, const KeyIndex& index,
                 const ConstMatrix& keys, const ConstMatrix& angles, const Matrix& block_keys,
                 const Matrix& block_angles);

}  // namespace sheaf
