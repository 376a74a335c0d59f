#pragma once

#include <optional>

#include "backend/attention.hpp"
#include "cuda/instruction.hpp"

namespace sheaf::cuda {

/// For tests and benchmarks. What is left open follows from the device and the shape.
struct AttentionChoices {
  std::optional<Instruction> instruction{};
  std::optional<bool> cudnn_forward{};  ///< where cuDNN takes the call
  std::optional<Index> score_bytes{};   ///< memory for one round of the backward pass
};

Offer<Attention> make_attention(const Context& context, const AttentionShape& shape,
                                const AttentionChoices& choices = {});

}  // namespace sheaf::cuda
