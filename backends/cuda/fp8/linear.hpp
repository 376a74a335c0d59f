#pragma once

#include "backend/fp8_linear.hpp"
#include "cuda/product.hpp"

namespace sheaf::cuda::fp8 {

/// For inputs and outputs in eights, whether or not the shape gains. `products` must outlive it.
Offer<Fp8Linear> make_linear(const Context& context, Products& products, const LinearShape& shape);

/// Runs the input's step and casts its result to e4m3. `row_scratch` has a value for each row.
void quantize_input(const Context& context, const LinearInput& input, const Copies& to, float* row_scratch);

}  // namespace sheaf::cuda::fp8
