#include "cuda/experts/slot_gemm.cuh"

namespace sheaf::cuda::experts {

void project_down(const gemm::Launch& launch, const Schedule& schedule, const SlotInputs& inputs,
                  const Matrix& out) {
  multiply_slots<DownGemm>(launch, schedule, inputs, nullptr, out.cols, gemm::StoreRows{gemm::rows_map(out)});
}

void gate_up_dgrad(const gemm::Launch& launch, const Schedule& schedule, const SlotInputs& inputs,
                   const Matrix& out) {
  multiply_slots<GateUpDgradGemm>(launch, schedule, inputs, nullptr, out.cols,
                                  gemm::StoreRows{gemm::rows_map(out)});
}

}  // namespace sheaf::cuda::experts
