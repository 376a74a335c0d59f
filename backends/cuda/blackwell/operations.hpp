#pragma once

#include "cuda/blackwell/layout.hpp"
#include "cuda/product.hpp"

// Operations whose products all come from NVIDIA's libraries, which use Blackwell's `tcgen05`. Each also runs
// on Hopper, where it is tested.

namespace sheaf::cuda::blackwell {

/// Both passes by cuDNN. Hopper's backward pass needs spare memory for each slot's longest document, squared.
Offer<Attention> make_attention(const Context& context, const AttentionShape& shape,
                                Index spare_bytes = cudnn_spare_bytes);

/// CUTLASS's grouped products in bf16, with the gather, SwiGLU and the sums in kernels between them.
Offer<Experts> make_experts(const Device& device, const Context& context, const ExpertsShape& shape);

/// cuBLASLt's fp8 products around the row kernel. `products` must outlive it.
Offer<Head> make_fp8_head(const Device& device, const Context& context, Products& products,
                          const HeadShape& shape, Index chunk_bytes = HeadOptions().chunk_bytes);

}  // namespace sheaf::cuda::blackwell
