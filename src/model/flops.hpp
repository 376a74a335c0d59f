#pragma once

#include <array>
#include <numeric>

#include "deck/model_config.hpp"
#include "model/pass.hpp"

namespace sheaf {

/// The matrix work of a forward and a backward pass over real tokens, by `Part`. Causal attention counts
/// half, and recomputation not at all.
struct ModelFlops {
  std::array<double, part_count> parts{};

  ModelFlops(const ModelConfig& config, double tokens, double length_squares);

  double total() const { return std::accumulate(parts.begin(), parts.end(), 0.0); }
};

/// The same for the encoder. A frozen one has only its forward pass.
double encoder_flops(const ModelConfig& config, bool frozen, double patches, double frame_squares);

}  // namespace sheaf
