#include "cuda/experts/halves.cuh"
#include "cuda/gemm/store_sums.cuh"

namespace sheaf::cuda::experts {

namespace {

/// [hidden, width] for each expert, summed over its slots. The longest sums start first.
template <Halves halves>
struct WeightGradOperands {
  static constexpr int cluster = 2;
  static constexpr bool gathers = true;
  static constexpr Order left_order = Order::k_minor;
  static constexpr Order right_order = Order::k_minor;

  gemm::GatheredRows left;
  CUtensorMap right;
  Schedule schedule;
  Bands tiles;  ///< of one expert
  bool skip_idle;

  WeightGradOperands(const Schedule& work, const Dispatch& dispatch, const WeightGrad& args)
      : left(gemm::gathered_rows(args.of_rows, dispatch.row_of_slot)),
        right(gemm::panel_map(args.of_slots, halves == Halves::none ? 1 : 2)),
        schedule(work),
        tiles{count_of(args.of_rows.cols, cluster * gemm::tile_rows),
              count_of(args.of_slots.cols, tile_span<halves>)},
        skip_idle(args.accumulate) {
    tiles.height = band_height(tiles.across, cluster);
  }

  __device__ __forceinline__ Tile tile(int index, int rank) const {
    if (index / tiles.count() >= (skip_idle ? schedule.totals->busy_experts : schedule.experts)) return {};
    const SlotRange range = schedule.by_load[index / tiles.count()];
    const int2 at = tiles[index % tiles.count()];
    const int row = (at.x * cluster + rank) * gemm::tile_rows;
    // An idle expert sums one panel from before the first slot, where both operands read as zeros.
    return {.group = range.expert,
            .row = row,
            .col = at.y * tile_span<halves>,
            .rows = min(left.cols - row, gemm::tile_rows),
            .first = range.slots == 0 ? -panel : range.first,
            .steps = max(range.slots / panel, 1)};
  }

  __device__ __forceinline__ Corner right_corner(const Tile& tile, int step, int index) const {
    return {tile.col + index * panel % tile_span<halves>, tile.first + step * panel,
            index * panel / tile_span<halves>};
  }
};

}  // namespace

void down_wgrad(const gemm::Launch& launch, const Schedule& schedule, const Dispatch& dispatch,
                const WeightGrad& args) {
  gemm::launch_gemm(launch, WeightGradOperands<Halves::none>(schedule, dispatch, args),
                    gemm::StoreSums<false>(args.grad, schedule.experts, args.accumulate));
}

void gate_up_wgrad(const gemm::Launch& launch, const Schedule& schedule, const Dispatch& dispatch,
                   const WeightGrad& args) {
  gemm::launch_gemm(launch, WeightGradOperands<Halves::side_by_side>(schedule, dispatch, args),
                    gemm::StoreSums<true>(args.grad, 2 * schedule.experts, args.accumulate));
}

}  // namespace sheaf::cuda::experts
