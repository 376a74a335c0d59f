#pragma once

#include <cstdint>
#include <optional>

#include "backend/attention.hpp"
#include "cuda/context.hpp"

namespace sheaf::cuda {

/// `warp` is `mma.sync`, which Blackwell has too. `warpgroup` is `wgmma`, which only Hopper has.
enum class TensorCores : std::uint8_t { warp, warpgroup };

/// For tests and benchmarks. What is left open follows from the device and the shape.
struct AttentionChoices {
  std::optional<TensorCores> cores{};
  std::optional<bool> cudnn_forward{};  ///< where cuDNN takes the call
  std::optional<Index> score_bytes{};   ///< memory for one round of the backward pass
};

Offer<Attention> make_attention(const Context& context, const AttentionShape& shape,
                                const AttentionChoices& choices = {});

}  // namespace sheaf::cuda
