#include "cuda/device/warp_mma.cuh"
#include "cuda/experts/kernels.hpp"

namespace sheaf::cuda::experts {
namespace {

constexpr int block_warps = 4;

/// Sums `count(other, its slots)` over all experts, in every lane.
template <class Count>
__device__ __forceinline__ int count_experts(const std::int32_t* first_slot, int experts, Count count) {
  int total = 0;
#pragma unroll 8
  for (int other = lane_index(); other < experts; other += warp_size) {
    total += count(other, first_slot[other + 1] - first_slot[other]);
  }
  return __reduce_add_sync(all_lanes, total);
}

/// A warp for each expert. It counts what comes before its expert in each list, and writes its entries.
__global__ void schedule_kernel(const std::int32_t* first_slot, Schedule schedule) {
  cudaTriggerProgrammaticLaunchCompletion();
  const int experts = static_cast<int>(schedule.experts);
  const int expert = static_cast<int>(blockIdx.x) * block_warps + warp_index();
  if (expert >= experts) return;
  const int first = first_slot[expert];
  const int slots = first_slot[expert + 1] - first;
  Schedule::Totals totals{};

#pragma unroll
  for (int list = 0; list < Schedule::clusters; ++list) {
    const int most = (list + 1) * gemm::tile_rows;
    const auto bands_in = [&](int count) { return (count + most - 1) / most; };
    const int earlier = count_experts(first_slot, expert, [&](int, int others) { return bands_in(others); });
    for (int band = lane_index(); band < bands_in(slots); band += warp_size) {
      schedule.bands[list][earlier + band] = {expert, first + band * most, min(slots - band * most, most)};
    }
    totals.bands[list] = earlier + bands_in(slots);
  }

  const int busier = count_experts(first_slot, experts, [&](int other, int others) {
    return others > slots || (others == slots && other < expert);
  });
  totals.busy_experts = count_experts(first_slot, experts, [](int, int others) { return others > 0; });
  if (lane_index() != 0) return;
  schedule.by_load[busier] = {expert, first, slots};
  if (expert == experts - 1) *schedule.totals = totals;
}

}  // namespace

void build_schedule(const Context& context, const Dispatch& dispatch, const Schedule& schedule) {
  const auto blocks = static_cast<unsigned>(ceil_div(schedule.experts, block_warps));
  schedule_kernel<<<blocks, block_warps * warp_size, 0, context.stream>>>(dispatch.first_slot, schedule);
  check(cudaGetLastError(), "scheduling the experts' GEMMs");
}

}  // namespace sheaf::cuda::experts
