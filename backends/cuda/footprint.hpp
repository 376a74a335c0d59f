#pragma once

#include <string>

#include "core/scalar.hpp"

// Each operation has a `layout.hpp` with its buffers, its reasons to decline a shape, and a `footprint`.
// Those headers call nothing of CUDA, since backends/projected compiles them in every build.

namespace sheaf::cuda {

/// What an operation would answer for a shape, without being made.
struct Footprint {
  std::string objection;  ///< empty if it takes the shape
  Index saved_bytes = 0;
  Index scratch_bytes = 0;
  bool runs_in_fp8 = false;
  Index slot_alignment = 1;  ///< of the experts
};

}  // namespace sheaf::cuda
