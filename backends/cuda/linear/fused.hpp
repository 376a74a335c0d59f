#pragma once

#include "backend/epilogue.hpp"
#include "cuda/context.hpp"

namespace sheaf::cuda {

/// As `Backend::multiply_fused`. `counter` is one word of scratch memory.
bool multiply_fused(const Context& context, const Gemm& wide, const Epilogue& epilogue,
                    std::int32_t* counter);

}  // namespace sheaf::cuda
