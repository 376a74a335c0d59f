#pragma once

#include "cuda/head/head.hpp"
#include "cuda/head/kernels.hpp"

namespace sheaf::cuda::fp8 {

/// The fused head with its three products in fp8, for the shapes that `cuda::make_head` takes, whether or not
/// they gain.
Offer<Head> make_head(const Context& context, Products& products, const HeadShape& shape,
                      const HeadOptions& options);

/// The logits' gradient, as a factor for each row times codes.
///
/// A row's largest entry is its target's, which is minus the sum of all others. That entry becomes e5m2's
/// largest code, so it is exact and nothing can overflow. Only entries below 1.3e-10 of it round to zero:
/// 3e-5 of the row's mass at most, with 248,320 tokens.
struct RowScaling {
  const float* scale = nullptr;  ///< of the loss
  float* to_codes = nullptr;     ///< [rows] multiplies the powers
  float* factors = nullptr;      ///< [rows]
};

/// Also completes `chunk.powers` at the targets.
void scale_powers(const Context& context, const head::Chunk& chunk, const RowScaling& scaling);

}  // namespace sheaf::cuda::fp8
