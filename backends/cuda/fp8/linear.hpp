#pragma once

#include "backend/fp8_linear.hpp"
#include "cuda/product.hpp"

namespace sheaf::cuda::fp8 {

/// For inputs and outputs in eights, whether or not the shape gains. `products` must outlive it.
Offer<Fp8Linear> make_linear(const Context& context, Products& products, const LinearShape& shape);

}  // namespace sheaf::cuda::fp8
