#pragma once

#include "backend/experts.hpp"
#include "cuda/context.hpp"
#include "cuda/gemm/launch.hpp"

namespace sheaf::cuda {

/// Grouped products with the gather, SwiGLU and its derivative fused in, for bf16 and widths in eights.
Offer<Experts> make_experts(const Context& context, const ExpertsShape& shape);

/// The same with a given instruction, so that Hopper can test the form that other GPUs run.
Offer<Experts> make_experts(const Context& context, const ExpertsShape& shape, gemm::Instruction instruction);

}  // namespace sheaf::cuda
