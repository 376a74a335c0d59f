#pragma once

#include <type_traits>

#include "cuda/experts/adapter.cuh"
#include "cuda/gemm/scaled.cuh"

// The four GEMMs of slots with their expert's weights.

namespace sheaf::cuda::experts {

using gemm::OperandTypes;

/// `InFp8` names the GEMM's operand types when it runs in fp8.
template <int Cluster, bool Gathers, Order WeightOrder, Halves TwoHalves, OperandTypes InFp8>
struct SlotGemm {
  static constexpr int cluster = Cluster;
  static constexpr bool gathers = Gathers;
  static constexpr Order weight_order = WeightOrder;
  static constexpr bool is_forward = WeightOrder == Order::k_major;
  static constexpr Halves halves = TwoHalves;
  static constexpr OperandTypes in_fp8 = InFp8;
};

// Two blocks share the weights that they load, but skip padding only 128 slots at a time. That pays only for
// the last of these.
using GateUpGemm = SlotGemm<1, true, Order::k_major, Halves::side_by_side, OperandTypes::e4m3>;
using DownGemm = SlotGemm<1, false, Order::k_major, Halves::none, OperandTypes::e4m3>;
using DownDgradGemm = SlotGemm<1, true, Order::k_minor, Halves::none, OperandTypes::e5m2_by_e4m3>;
using GateUpDgradGemm = SlotGemm<2, false, Order::k_minor, Halves::in_turn, OperandTypes::e5m2_by_e4m3>;

template <class Gemm, OperandTypes Types>
struct SlotOperands {
  static constexpr int cluster = Gemm::cluster;
  static constexpr bool gathers = Gemm::gathers;
  static constexpr Halves halves = Gemm::halves;
  static constexpr OperandTypes types = Types;
  static constexpr bool promotes = false;
  static constexpr Order left_order = Order::k_major;
  static constexpr Order right_order = types == OperandTypes::bf16 ? Gemm::weight_order : Order::k_major;

  std::conditional_t<gathers, gemm::GatheredRows, CUtensorMap> left;
  CUtensorMap right;
  Schedule schedule;
  int tiles_across;
  int height;
  int steps;

  /// `cols` of the output counts one half, where there are two.
  SlotOperands(const Schedule& work, const Matrix& input, const std::int32_t* list, const Matrix& weights,
               Index cols)
      : schedule(work),
        tiles_across(count_of(cols, tile_span<halves>)),
        height(band_height(tiles_across, cluster)) {
    constexpr int turns = halves == Halves::in_turn ? 2 : 1;
    steps = turns * count_of(input.cols, panel);
    if constexpr (gathers) {
      left = gemm::gathered_rows(input, list);
    } else {
      left = gemm::panel_map(input, turns);
    }
    const Index groups = schedule.experts * (halves == Halves::none ? 1 : 2);
    right = right_order == Gemm::weight_order ? gemm::panel_map(weights, groups)
                                              : gemm::side_by_side_map(weights, input.cols, groups);
  }

  __device__ __forceinline__ Tile tile(int index, int rank) const {
    const Bands tiles{schedule.totals->bands[cluster - 1], tiles_across, height};
    if (index >= tiles.count()) return {};
    const int2 at = tiles[index];
    const SlotRange band = schedule.bands[cluster - 1][at.x];
    const int share = (band.slots / panel + cluster - 1) / cluster * panel;
    return {.group = band.expert,
            .row = band.first + rank * share,
            .col = at.y * tile_span<halves>,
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

/// `list` is for the GEMMs that gather. A `Rare` epilogue gets no kernel without the addends.
template <class Gemm, bool Rare = false, class Epilogue>
void multiply_slots(const gemm::Launch& launch, const Schedule& schedule, const SlotInputs& inputs,
                    const std::int32_t* list, Index cols, const Epilogue& epilogue) {
  const auto run = [&]<class Whole>(const Whole& whole) {
    const fp8::Codes& left = inputs.input_codes;
    const fp8::Codes& right = inputs.weight_codes;
    if (left) {
      gemm::launch_gemm(launch,
                        SlotOperands<Gemm, Gemm::in_fp8>(schedule, left.pairs(), list, right.pairs(), cols),
                        gemm::Scaled<Whole>{whole, &left.scale->value, &right.scale->value});
    } else {
      gemm::launch_gemm(
          launch, SlotOperands<Gemm, OperandTypes::bf16>(schedule, inputs.input, list, inputs.weights, cols),
          whole);
    }
  };
  const auto& [thin, factor] = inputs.adapter;
  if constexpr (!Rare) {
    if (!factor && !inputs.bias.values) return run(epilogue);
  }
  run(WithAddends<Epilogue, Gemm::halves, Gemm::is_forward>{epilogue, typed<Bf16>(factor ? thin : Matrix{}),
                                                            typed<Bf16>(factor), BiasRows(inputs.bias),
                                                            static_cast<int>(cols)});
}

}  // namespace sheaf::cuda::experts
