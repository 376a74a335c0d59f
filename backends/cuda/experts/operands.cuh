#pragma once

#include <type_traits>

#include "cuda/experts/kernels.hpp"
#include "cuda/gemm/kernel.cuh"

// How the experts' products find their tiles and panels.

namespace sheaf::cuda::experts {

using gemm::Corner;
using gemm::count_of;
using gemm::panel;
using gemm::Tile;

/// How a product meets gate and up, which are groups of their own in the tensor maps.
enum class Halves : std::uint8_t {
  none,
  side_by_side,  ///< a tile's columns are the gate's, and then the same of up
  in_turn,       ///< the sum runs over the gate's columns, and then over up's
};

template <Halves halves>
inline constexpr int tile_span = halves == Halves::side_by_side ? gemm::tile_cols / 2 : gemm::tile_cols;

/// Slots times their expert's weights.
template <int Cluster, bool Gathers, Order RightOrder, Halves halves>
struct SlotOperands {
  static constexpr int cluster = Cluster;
  static constexpr bool gathers = Gathers;
  static constexpr Order left_order = Order::k_major;
  static constexpr Order right_order = RightOrder;
  using Left = std::conditional_t<Gathers, gemm::GatheredRows, CUtensorMap>;

  Left left;
  CUtensorMap right;
  Plan plan;
  int tiles_across;
  int steps;

  /// `cols` of the output and the `depth` of the sum count one half, where there are two.
  SlotOperands(const Left& slots, const Matrix& weights, const Plan& work, Index cols, Index depth)
      : left(slots),
        right(gemm::panel_map(weights, work.experts * (halves == Halves::none ? 1 : 2))),
        plan(work),
        tiles_across(count_of(cols, tile_span<halves>)),
        steps(count_of(depth, panel) * (halves == Halves::in_turn ? 2 : 1)) {}

  __device__ __forceinline__ Tile tile(int index, int rank) const {
    if (index / tiles_across >= plan.totals->bands[cluster - 1]) return {};
    const SlotRange band = plan.bands[cluster - 1][index / tiles_across];
    const int share = (band.slots / panel + cluster - 1) / cluster * panel;
    return {.group = band.expert,
            .row = band.first + rank * share,
            .col = index % tiles_across * tile_span<halves>,
            .rows = min(share, band.slots - rank * share),
            .steps = steps};
  }

  __device__ __forceinline__ Corner left_corner(const Tile& tile, int step, int index) const {
    const int half = half_of(step);
    return {(step - half * (steps / 2)) * panel, tile.row + index * panel, half};
  }

  __device__ __forceinline__ Corner right_corner(const Tile& tile, int step, int index) const {
    const int half = halves == Halves::side_by_side ? index / 2 : half_of(step);
    const int col = tile.col + index * panel % tile_span<halves>;
    const int k = left_corner(tile, step, 0).x;
    const int group = halves == Halves::none ? tile.group : 2 * tile.group + half;
    return gemm::corner<right_order>(col, k, group);
  }

 private:
  __device__ __forceinline__ int half_of(int step) const {
    return halves == Halves::in_turn && step >= steps / 2;
  }
};

/// [hidden, width] for each expert, summed over its slots. The longest sums start first.
template <Halves halves>
struct WeightGradOperands {
  static constexpr int cluster = 2;
  static constexpr bool gathers = true;
  static constexpr Order left_order = Order::k_minor;
  static constexpr Order right_order = Order::k_minor;

  gemm::GatheredRows left;
  CUtensorMap right;
  Plan plan;
  int tiles_across;
  int tiles_per_expert;
  bool skip_idle;

  WeightGradOperands(const Plan& work, const Dispatch& dispatch, const WeightGrad& args)
      : left(gemm::gathered_rows(args.of_rows, dispatch.row_of_slot)),
        right(gemm::panel_map(args.of_slots, halves == Halves::none ? 1 : 2)),
        plan(work),
        tiles_across(count_of(args.of_slots.cols, tile_span<halves>)),
        tiles_per_expert(tiles_across * count_of(args.of_rows.cols, cluster * gemm::tile_rows)),
        skip_idle(args.accumulate) {}

  __device__ __forceinline__ Tile tile(int index, int rank) const {
    if (index / tiles_per_expert >= (skip_idle ? plan.totals->busy_experts : plan.experts)) return {};
    const SlotRange range = plan.by_load[index / tiles_per_expert];
    const int own = index % tiles_per_expert;
    const int row = (own / tiles_across * cluster + rank) * gemm::tile_rows;
    // An idle expert sums one panel from before the first slot, where both operands read as zeros.
    return {.group = range.expert,
            .row = row,
            .col = own % tiles_across * tile_span<halves>,
            .rows = min(left.cols - row, gemm::tile_rows),
            .first = range.slots == 0 ? -panel : range.first,
            .steps = max(range.slots / panel, 1)};
  }

  __device__ __forceinline__ Corner right_corner(const Tile& tile, int step, int index) const {
    return {tile.col + index * panel % tile_span<halves>, tile.first + step * panel,
            index * panel / tile_span<halves>};
  }
};

}  // namespace sheaf::cuda::experts
