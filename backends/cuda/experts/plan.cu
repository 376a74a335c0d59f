#include "cuda/device/warp_mma.cuh"
#include "cuda/experts/kernels.hpp"

namespace sheaf::cuda::experts {
namespace {

constexpr int block_warps = 4;

/// A warp for each expert. It counts what comes before its expert in both lists, and writes its entries.
__global__ void plan_kernel(const std::int32_t* first_slot, Plan plan) {
  cudaTriggerProgrammaticLaunchCompletion();
  const int experts = static_cast<int>(plan.experts);
  const int expert = static_cast<int>(blockIdx.x) * block_warps + warp_index();
  if (expert >= experts) return;
  const auto bands_in = [](int slots) { return (slots + Plan::band_slots - 1) / Plan::band_slots; };
  const int first = first_slot[expert];
  const int slots = first_slot[expert + 1] - first;

  int earlier_bands = 0;
  int busier = 0;
  int busy = 0;
  for (int other = lane_index(); other < experts; other += warp_size) {
    const int others = first_slot[other + 1] - first_slot[other];
    earlier_bands += other < expert ? bands_in(others) : 0;
    busier += others > slots || (others == slots && other < expert);
    busy += others > 0;
  }
  earlier_bands = __reduce_add_sync(all_lanes, earlier_bands);
  busier = __reduce_add_sync(all_lanes, busier);
  busy = __reduce_add_sync(all_lanes, busy);

  for (int band = lane_index(); band < bands_in(slots); band += warp_size) {
    const int done = band * Plan::band_slots;
    plan.bands[earlier_bands + band] = {expert, first + done, min(slots - done, Plan::band_slots)};
  }
  if (lane_index() != 0) return;
  plan.by_load[busier] = {expert, first, slots};
  if (expert == experts - 1) *plan.totals = {earlier_bands + bands_in(slots), busy, {}};
}

}  // namespace

void make_plan(const Context& context, const Dispatch& dispatch, const Plan& plan) {
  const auto blocks = static_cast<unsigned>(ceil_div(plan.experts, block_warps));
  plan_kernel<<<blocks, block_warps * warp_size, 0, context.stream>>>(dispatch.first_slot, plan);
  check(cudaGetLastError(), "planning the experts' products");
}

}  // namespace sheaf::cuda::experts
