#pragma once

#include "backend/head.hpp"
#include "cuda/gemm/launch.hpp"
#include "cuda/product.hpp"

namespace sheaf::cuda {

struct HeadOptions {
  Instruction instruction = Instruction::wgmma;
  /// Bounds the memory for a chunk's logits, and so its rows.
  Index chunk_bytes = Index{2} << 30;
};

/// A head whose first product exponentiates the logits as it writes them, so that no kernel but the three
/// products touches them. For bf16 and a hidden size in eights. `products` must outlive it.
Offer<Head> make_head(const Context& context, Products& products, const HeadShape& shape,
                      const HeadOptions& options);

}  // namespace sheaf::cuda
