#pragma once

#include "core/matrix.hpp"
#include "cuda/context.hpp"

namespace sheaf::cuda::blackwell {

/// A row's miss is the negated gradient of its target's logit. Both results are 0 where there is none.
void find_misses(const Context& context, const Matrix& d_logits, const std::int32_t* targets, float* misses,
                 float* inverses);

}  // namespace sheaf::cuda::blackwell
