#include "cuda/experts/operands.cuh"
#include "cuda/gemm/store_sums.cuh"

namespace sheaf::cuda::experts {

void down_grad(const gemm::Launch& launch, const Plan& plan, const Dispatch& dispatch,
               const WeightGrad& args) {
  gemm::launch_product(launch, WeightGradOperands<Halves::none>(plan, dispatch, args),
                       gemm::StoreSums<false>(args.grad, plan.experts, args.accumulate));
}

void gate_up_grad(const gemm::Launch& launch, const Plan& plan, const Dispatch& dispatch,
                  const WeightGrad& args) {
  gemm::launch_product(launch, WeightGradOperands<Halves::side_by_side>(plan, dispatch, args),
                       gemm::StoreSums<true>(args.grad, 2 * plan.experts, args.accumulate));
}

}  // namespace sheaf::cuda::experts
