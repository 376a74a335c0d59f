#pragma once

#include "backend/gemm.hpp"
#include "cuda/context.hpp"

namespace sheaf::cuda {

/// As `Backend::multiply_both`. `counter` is one word of scratch memory.
bool multiply_both(const Context& context, const Gemm& wide, const Gemm& thin, std::int32_t* counter);

}  // namespace sheaf::cuda
