#pragma once

#include <memory>

#include "backend/backend.hpp"
#include "kernels/tile.hpp"

// The seam's operations as tasks for teams that work on tiles. They take any shape, on any device.

namespace sheaf {

void multiply_tiled(const Device& device, const TileMath& math, const Product& product);

std::unique_ptr<Attention> make_tiled_attention(const Device& device, const TileMath& math,
                                                const AttentionShape& shape);

std::unique_ptr<DeltaMixer> make_tiled_delta_mixer(const Device& device, const TileMath& math,
                                                   const DeltaShape& shape);

std::unique_ptr<Experts> make_tiled_experts(const Device& device, const TileMath& math,
                                            const ExpertsShape& shape);

}  // namespace sheaf
