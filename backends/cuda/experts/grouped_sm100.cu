#include "cuda/experts/grouped.cuh"

namespace sheaf::cuda::experts {

/// Two multiprocessors share each `tcgen05` instruction, and so the loads of its operands.
struct Sm100Tags : Bf16Tags {
  using Architecture = cutlass::arch::Sm100;
  using Tile = cute::Shape<cute::_256, cute::_256, cute::_64>;
  using Mainloop = cutlass::gemm::KernelPtrArrayTmaWarpSpecialized2SmSm100;
  using Epilogue = cutlass::epilogue::PtrArrayTmaWarpSpecialized2Sm;
};

void multiply_grouped_sm100(const Context& context, const GroupedGemm& grouped) {
  multiply_grouped_with<Sm100Tags>(context, grouped);
}

}  // namespace sheaf::cuda::experts
