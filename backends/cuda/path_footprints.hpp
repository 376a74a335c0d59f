#pragma once

#include <optional>

#include "cuda/blackwell/layout.hpp"
#include "cuda/paths.hpp"

// What the operation on a platform's path would answer for a shape.

namespace sheaf::cuda {

inline Footprint footprint(const Context& context, const Platform& platform, const AttentionShape& shape) {
  return path_for(platform, shape) == AttentionPath::cudnn ? blackwell::footprint(context, shape)
                                                           : attention::footprint(context, shape);
}

inline Footprint footprint(const Context& context, const Platform& platform, const ExpertsShape& shape) {
  const ExpertsPath path = path_for(platform, shape);
  if (path == ExpertsPath::grouped) return blackwell::footprint(context, shape);
  return experts::footprint(context, shape, {best_instruction(context), path == ExpertsPath::fused_fp8});
}

/// None for the chunked head, which any backend can make.
inline std::optional<Footprint> footprint(const Context& context, const Platform& platform,
                                          const HeadShape& shape) {
  const HeadPath path = path_for(platform, shape);
  if (path == HeadPath::chunked) return std::nullopt;
  if (path == HeadPath::chunked_fp8) return blackwell::footprint(context, shape);
  return path == HeadPath::fused_fp8 ? fp8::head::footprint(context, shape) : head::footprint(context, shape);
}

}  // namespace sheaf::cuda
