#include "cuda/experts/halves.cuh"
#include "cuda/gemm/scaled.cuh"
#include "cuda/gemm/store_sums.cuh"

namespace sheaf::cuda::experts {

namespace {

using gemm::OperandTypes;

/// [hidden, width] for each expert, summed over its slots. The longest sums start first.
template <Halves halves, OperandTypes Types>
struct WeightGradOperands {
  static constexpr int cluster = 2;
  static constexpr bool gathers = true;
  static constexpr OperandTypes types = Types;
  static constexpr bool in_fp8 = types != OperandTypes::bf16;
  static constexpr bool promotes = in_fp8;
  static constexpr Order left_order = Order::k_minor;
  static constexpr Order right_order = in_fp8 ? Order::k_major : Order::k_minor;
  static constexpr int groups = halves == Halves::none ? 1 : 2;
  static constexpr int step_slots = in_fp8 ? 2 * panel : panel;

  gemm::GatheredRows left;
  CUtensorMap right;
  Schedule schedule;
  int hidden;
  Bands tiles;  ///< of one expert
  bool skip_idle;

  WeightGradOperands(const Schedule& work, const Dispatch& dispatch, const WeightGrad& args)
      : left(gemm::gathered_rows(in_fp8 ? args.row_codes.pairs() : args.of_rows, dispatch.row_of_slot)),
        right(in_fp8
                  ? gemm::side_by_side_map(args.slot_codes.pairs(), args.of_slots.rows / groups / 2, groups)
                  : gemm::panel_map(args.of_slots, groups)),
        schedule(work),
        hidden(static_cast<int>(args.of_rows.cols)),
        tiles{count_of(hidden, cluster * gemm::tile_rows), count_of(args.of_slots.cols, tile_span<halves>)},
        skip_idle(args.accumulate) {
    tiles.height = band_height(tiles.across, cluster);
  }

  __device__ __forceinline__ Tile tile(int index, int rank) const {
    if (index / tiles.count() >= (skip_idle ? schedule.totals->busy_experts : schedule.experts)) return {};
    const SlotRange range = schedule.by_load[index / tiles.count()];
    const int2 at = tiles[index % tiles.count()];
    const int row = (at.x * cluster + rank) * gemm::tile_rows;
    // An idle expert sums one step from before the first slot, where both operands read as zeros.
    const int first = range.slots == 0 ? -step_slots : range.first;
    return {.group = range.expert,
            .row = row,
            .col = at.y * tile_span<halves>,
            .rows = min(hidden - row, gemm::tile_rows),
            .first = first,
            .steps = max((range.slots + step_slots - 1) / step_slots, 1),
            .end = first + range.slots};
  }

  __device__ __forceinline__ Corner right_corner(const Tile& tile, int step, int index) const {
    return gemm::corner<right_order>(tile.col + index * panel % tile_span<halves>,
                                     tile.first / (step_slots / panel) + step * panel,
                                     index * panel / tile_span<halves>);
  }
};

/// With two halves, the gradient is transposed: [2 × width, hidden].
template <Halves halves, OperandTypes InFp8>
void weight_grad(const gemm::Launch& launch, const Schedule& schedule, const Dispatch& dispatch,
                 const WeightGrad& args) {
  constexpr bool transposed = halves != Halves::none;
  const Index groups = (transposed ? 2 : 1) * schedule.experts;
  if (!args.slot_codes) {
    return gemm::launch_gemm(launch, WeightGradOperands<halves, OperandTypes::bf16>(schedule, dispatch, args),
                             gemm::StoreSums<transposed>(args.grad, groups, args.accumulate));
  }
  gemm::launch_gemm(
      launch, WeightGradOperands<halves, InFp8>(schedule, dispatch, args),
      gemm::Scaled<gemm::StoreSums<transposed, true>>{
          {args.grad, groups, args.accumulate}, &args.row_codes.scale->value, &args.slot_codes.scale->value});
}

}  // namespace

void down_wgrad(const gemm::Launch& launch, const Schedule& schedule, const Dispatch& dispatch,
                const WeightGrad& args) {
  weight_grad<Halves::none, OperandTypes::e5m2_by_e4m3>(launch, schedule, dispatch, args);
}

void gate_up_wgrad(const gemm::Launch& launch, const Schedule& schedule, const Dispatch& dispatch,
                   const WeightGrad& args) {
  weight_grad<Halves::side_by_side, OperandTypes::e4m3_by_e5m2>(launch, schedule, dispatch, args);
}

}  // namespace sheaf::cuda::experts
