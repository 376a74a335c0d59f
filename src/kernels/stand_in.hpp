#pragma once

#include <span>

#include "kernels/dispatch.hpp"

// What one rank runs in place of the ranks that a projection lacks.

namespace sheaf {

/// Bytes that a message moves. `to` may be `from`.
struct Movement {
  void* to = nullptr;
  const void* from = nullptr;
  Index bytes = 0;
  Index period = 0;  ///< `from` has only so many, and repeats
};

/// Does what a collective's kernel does to its own GPU: it makes the movements on so many `multiprocessors`,
/// and holds those until `seconds` have passed.
void pass_message(const Device& device, std::span<const Movement> movements, Index multiprocessors,
                  double seconds);

// The sum over ranks that all have the same values.
void scale_values(const Device& device, double* values, Index count, int ranks);
void scale_values(const Device& device, std::int32_t* values, Index count, int ranks);

/// Routing that gives the first of so many `ranks` `load` times the mean load.
struct ForcedRouting {
  Index experts = 0;
  Index top_k = 0;
  Index ranks = 1;
  float load = 1;
};

/// Draws the rows' experts anew, and leaves their probabilities.
void force_choices(const Device& device, const Choices& choices, Index rows, const ForcedRouting& routing,
                   Index layer);

}  // namespace sheaf
