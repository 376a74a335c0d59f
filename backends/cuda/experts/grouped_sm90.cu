#include "cuda/experts/grouped.cuh"

namespace sheaf::cuda::experts {

/// Lets the tests run Blackwell's path on Hopper, where training takes the fused kernels.
struct Sm90Tags : Bf16Tags {
  using Architecture = cutlass::arch::Sm90;
  using Tile = cute::Shape<cute::_128, cute::_128, cute::_64>;
  using Mainloop = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative;
  using Epilogue = cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative;
};

void multiply_grouped_sm90(const Context& context, const GroupedGemm& grouped) {
  multiply_grouped_with<Sm90Tags>(context, grouped);
}

}  // namespace sheaf::cuda::experts
