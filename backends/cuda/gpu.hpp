#pragma once

#include <cstdint>

#include "core/scalar.hpp"

namespace sheaf::cuda {

/// The two forms of each tensor-core kernel. Only Hopper has `wgmma`; Blackwell has `mma.sync` too.
enum class Instruction : std::uint8_t { wgmma, mma_sync };

/// Tests change these, to reach with small problems the code that large ones run.
struct Tuning {
  Index score_bytes = 0;  ///< for dS in one round of attention's backward pass; 0 follows the shape
  Index logit_bytes = Index{2} << 30;  ///< for one chunk of the head's logits
  /// For cuDNN's backward pass, beyond what its front end lays out. Hopper needs more: for each slot and
  /// head, the square of the longest document.
  Index cudnn_spare_bytes = Index{32} << 20;
  bool always_fp8 = false;  ///< where a shape allows it, even if the casts cost more than it saves
};

/// All that a plan depends on besides its shape. The GPU need not be here.
struct Gpu {
  int compute_capability = 0;  ///< 90 for Hopper
  int multiprocessors = 0;
  int cudnn_version = 0;   ///< such as 91801; 0 keeps to our own attention
  int cutlass_target = 0;  ///< the compute capability whose grouped GEMM runs; 0 if the build has none
  Tuning tuning{};

  static constexpr Gpu with_current_libraries(int compute_capability, int multiprocessors) {
    return {compute_capability, multiprocessors, 92500, compute_capability};
  }

  bool has_fp8() const { return compute_capability >= 90; }
  /// B200 and B300. The later GPUs that share the name Blackwell lack their instructions.
  bool has_tcgen05() const { return compute_capability == 100 || compute_capability == 103; }
  /// `tcgen05` applies the scales of blocks, and the build has CUTLASS's kernels for it.
  bool has_mxfp8() const { return cutlass_target == 100 || cutlass_target == 103; }
  bool has_wgmma() const { return compute_capability == 90; }
  const char* instruction_name() const { return has_wgmma() ? "wgmma" : "mma.sync"; }
};

struct Context;  // a `Gpu` that is here, in "cuda/context.hpp"

}  // namespace sheaf::cuda
