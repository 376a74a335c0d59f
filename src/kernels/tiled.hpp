#pragma once

#include <memory>

#include "backend/backend.hpp"

// The seam's operations as tasks for teams that work on tiles. They take any shape, on any device.

namespace sheaf {

/// Where a backend plugs its own arithmetic into the tiled operations. The functions run on one host
/// thread; without them the teams use their own, on any device.
struct TileMath {
  const char* name = "portable";
  /// Unlike `Backend::multiply`, it takes any mix of types.
  void (*multiply)(const Gemm& product) = nullptr;
  /// See `TileTeam::solve`.
  void (*solve)(const ConstMatrix& lower, bool transposed, const Matrix& x) = nullptr;
  bool rounds = false;  ///< products may round their operands to bf16, for a GPU's matrix cores
};

void multiply_tiled(const Device& device, const TileMath& math, const Gemm& product);

std::unique_ptr<Attention> make_tiled_attention(const Device& device, const TileMath& math,
                                                const AttentionShape& shape);

std::unique_ptr<DeltaMixer> make_tiled_delta_mixer(const Device& device, const TileMath& math,
                                                   const DeltaShape& shape);

std::unique_ptr<Experts> make_tiled_experts(const Device& device, const TileMath& math,
                                            const ExpertsShape& shape);

}  // namespace sheaf
