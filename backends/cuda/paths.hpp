#pragma once

#include <cstdint>

#include "backend/attention.hpp"
#include "cuda/experts/layout.hpp"
#include "cuda/fp8/head/layout.hpp"

// Which kernels run an operation: pure functions of the platform and the shape. docs/gb300.md has the table.
// A path may still decline its shape.

namespace sheaf::cuda {

struct Platform {
  int compute_capability = 0;
  int cudnn_version = 0;         ///< such as 91801; 0 keeps to our own attention
  bool grouped_kernels = false;  ///< whether the build has CUTLASS's for this GPU

  /// B200 and B300. The later GPUs that share the name Blackwell lack their instructions.
  bool has_tcgen05() const { return compute_capability == 100 || compute_capability == 103; }
};

/// For planning a GPU that is not here.
constexpr Platform with_current_libraries(int compute_capability) {
  return {compute_capability, 91900, true};
}

/// `own` is `wgmma` on Hopper, and `mma.sync` elsewhere.
enum class AttentionPath : std::uint8_t { own, cudnn_forward, cudnn };
enum class ExpertsPath : std::uint8_t { fused, fused_fp8, grouped };
/// `chunked` is cuBLASLt's products around a row kernel, and takes any shape.
enum class HeadPath : std::uint8_t { fused, fused_fp8, chunked, chunked_fp8 };

inline AttentionPath path_for(const Platform& platform, const AttentionShape& shape) {
  // Our forward pass beats cuDNN's with wgmma, but not with mma.sync.
  if (platform.compute_capability == 90) return AttentionPath::own;
  const bool whole_documents = shape.query_rows == shape.key_rows && shape.query_slots == shape.key_slots;
  const bool narrow = shape.head_size <= 128;
  // 9.11 is the first without known faults in attention that also takes heads of 256 on Blackwell.
  if (platform.cudnn_version < 91100 || !whole_documents || !(narrow || shape.head_size == 256)) {
    return AttentionPath::own;
  }
  // Only there does a backward pass repeat bit for bit without memory for the square of the rows.
  const bool backward =
      platform.has_tcgen05() && platform.cudnn_version >= 91801 && narrow && shape.head_size % 16 == 0;
  return backward ? AttentionPath::cudnn : AttentionPath::cudnn_forward;
}

inline ExpertsPath path_for(const Platform& platform, const ExpertsShape& shape) {
  // Also where fp8 is allowed: our kernels for it would leave tcgen05 unused.
  if (platform.has_tcgen05() && platform.grouped_kernels) return ExpertsPath::grouped;
  return shape.fp8 && experts::gains_from_fp8(shape) ? ExpertsPath::fused_fp8 : ExpertsPath::fused;
}

inline HeadPath path_for(const Platform& platform, const HeadShape& shape) {
  const Context gpu{.compute_capability = platform.compute_capability};
  if (!head::objection(gpu, shape, {best_instruction(gpu)}).empty()) return HeadPath::chunked;
  const auto gains = [&](Index break_even) {
    return shape.fp8 && fp8::gains(shape.rows, shape.hidden, shape.vocabulary, break_even);
  };
  if (platform.has_tcgen05())
    return gains(fp8::linear_break_even) ? HeadPath::chunked_fp8 : HeadPath::chunked;
  return gains(fp8::head_break_even) ? HeadPath::fused_fp8 : HeadPath::fused;
}

}  // namespace sheaf::cuda
