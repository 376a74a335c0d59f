#pragma once

#include "backend/experts.hpp"
#include "cuda/context.hpp"
#include "cuda/gemm/launch.hpp"

namespace sheaf::cuda {

struct ExpertsOptions {
  Instruction instruction = Instruction::wgmma;
  /// The two products with gate and up, and the backward one with down, run in fp8. Widths come in sixteens.
  bool fp8 = false;
};

/// Grouped products with the gather, SwiGLU and its derivative fused in, for bf16 and widths in eights.
Offer<Experts> make_experts(const Context& context, const ExpertsShape& shape, const ExpertsOptions& options);

}  // namespace sheaf::cuda
