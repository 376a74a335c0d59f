#pragma once

#include "core/device.hpp"
#include "core/matrix.hpp"
#include "core/pieces.hpp"

namespace sheaf {

/// Looks each row's token up in `weight`; unused rows get zeros.
void embed(const Device& device, const PieceTable& table, const std::int32_t* tokens, const Matrix& weight,
           const Matrix& out);

/// Adds each row of `d_out` to its token's row of the fp32 `d_weight`. `by_token` lists the rows in use,
/// sorted by token, and then -1: one thread sums all rows of a token, so no atomics are needed.
void embed_backward(const Device& device, const std::int32_t* tokens, const std::int32_t* by_token,
                    const Matrix& d_out, const Matrix& d_weight);

}  // namespace sheaf
