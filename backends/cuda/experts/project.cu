#include "cuda/experts/operands.cuh"

namespace sheaf::cuda::experts {
namespace {

struct StoreRows {
  static constexpr int pieces = gemm::tile_cols / panel;
  using Held = gemm::Rounded;

  CUtensorMap out;

  __device__ __forceinline__ void prepare(Held&, gemm::Place, gemm::Outbox) const {}

  __device__ __forceinline__ void hold(Held& held, const gemm::Sums& sums, gemm::Place, gemm::Outbox) const {
    held.take(sums);
  }

  __device__ __forceinline__ void finish(int piece, const Held& held, gemm::Place place,
                                         gemm::Outbox outbox) const {
    gemm::store_panel(piece, held, out, place, outbox);
  }
};

}  // namespace

void project_down(const gemm::Launch& launch, const Plan& plan, const Matrix& activations, const Matrix& down,
                  const Matrix& out) {
  const SlotOperands<1, false, Order::k_major, Halves::none> operands(gemm::panel_map(activations), down,
                                                                      plan, out.cols, activations.cols);
  gemm::launch_product(launch, operands, StoreRows{gemm::rows_map(out)});
}

void project_back(const gemm::Launch& launch, const Plan& plan, const Matrix& projection_grads,
                  const Matrix& gate_up, const Matrix& out) {
  const SlotOperands<2, false, Order::k_minor, Halves::in_turn> operands(
      gemm::panel_map(projection_grads, 2), gate_up, plan, out.cols, projection_grads.cols);
  gemm::launch_product(launch, operands, StoreRows{gemm::rows_map(out)});
}

}  // namespace sheaf::cuda::experts
