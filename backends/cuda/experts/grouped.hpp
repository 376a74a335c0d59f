#pragma once

#include "backend/gemm.hpp"
#include "core/arena.hpp"
#include "core/dispatch.hpp"
#include "cuda/gpu.hpp"
#include "kernels/mx/codes.hpp"

// One GEMM for each expert over that expert's slots, through CUTLASS. The sizes never leave the device.

namespace sheaf::cuda::experts {

/// `product` comes from `linear`, `linear_dgrad` or `linear_wgrad`, with bf16 operands whose rows
/// are slots, and with the experts' weights, or their fp32 gradients, one below the other. Only a weight's
/// gradient takes an addend, which is itself. Columns come in eights.
struct GroupedGemm {
  Gemm product;
  const std::int32_t* first_slot = nullptr;  ///< [experts + 1]
  Index experts = 0;
  void* workspace = nullptr;
};

/// Room for each expert's sizes, addresses and strides, and for each multiprocessor's tensor maps.
constexpr Index grouped_workspace_bytes(Index experts, Index multiprocessors) {
  return 8 * round_up(16 * experts, Arena::alignment) + multiprocessors * 16384;
}

/// Whether the build has the kernels for a GPU of this compute capability.
bool has_grouped_kernels(int compute_capability);

/// An expert without slots gets no GEMM. Its weight's gradient becomes zero unless it accumulates.
void multiply_grouped(const Context& context, const GroupedGemm& grouped);
/// Likewise, if the context `has_mxfp8`.
void multiply_grouped(const Context& context, const mx::Gemm& product, void* workspace);

/// to[slot] = from[the slot's row], or zeros for padding, for the slots that an expert owns.
void gather_slots(const Context& context, const Dispatch& dispatch, const Matrix& from, const Matrix& to);

// Each is in a file that is compiled only for its own architectures.
void multiply_grouped_sm90(const Context& context, const GroupedGemm& grouped);
void multiply_grouped_sm100(const Context& context, const GroupedGemm& grouped);
void multiply_grouped_sm100(const Context& context, const mx::Gemm& product, void* workspace);

}  // namespace sheaf::cuda::experts
