#pragma once

#include "backend/delta.hpp"
#include "cuda/context.hpp"

namespace sheaf::cuda {

/// Gated DeltaNet on tensor cores, for bf16 and keys and values of one size, 64 or 128. It uses `wgmma` at
/// compute capability 90 and `mma.sync` otherwise.
Offer<DeltaMixer> make_delta_mixer(const Context& context, const DeltaShape& shape);

}  // namespace sheaf::cuda
