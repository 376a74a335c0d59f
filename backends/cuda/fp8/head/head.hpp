#pragma once

#include "cuda/head/head.hpp"

namespace sheaf::cuda::fp8 {

/// A head with its three products in fp8, for the shapes that `cuda::make_head` takes, whether or not they
/// gain. A logit above 65,504 makes the loss and the gradients non-finite.
Offer<Head> make_head(const Context& context, Products& products, const HeadShape& shape,
                      const HeadOptions& options);

}  // namespace sheaf::cuda::fp8
