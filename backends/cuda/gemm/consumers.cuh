#pragma once

#include <type_traits>

#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/mma.cuh"

// The warps of the GEMM kernel that multiply, and run the epilogue.

namespace sheaf::cuda::gemm {

/// Tells the compiler that all lanes agree, which moves control flow and descriptors to uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(all_lanes, value, 0); }

/// Walks through the pipeline's steps for one warp.
template <Instruction instruction, class Operands>
struct Mainloop {
  static constexpr Order left_order = Operands::left_order;
  static constexpr Order right_order = Operands::right_order;
  using Left = SharedTile<turns_left<Operands> ? 2 * panel : panel, panel>;
  using Right = std::conditional_t<right_order == Order::k_major, SharedTile<tile_cols, panel>,
                                   SharedTile<panel, tile_cols>>;

  /// If the lanes read the gathered rows themselves.
  static constexpr bool releases_by_lane =
      (instruction == Instruction::mma_sync || turns_left<Operands>) && Operands::gathers;
  static constexpr int releases =
      consumer_warps * (Operands::cluster + (releases_by_lane ? warp_size - 1 : 0));

  Pipeline pipeline;
  int warp;
  unsigned n = 0;

  __device__ __forceinline__ Left left() const { return {pipeline.left(n, warp * warp_rows / Left::rows)}; }
  __device__ __forceinline__ int left_row() const { return warp * warp_rows % Left::rows; }
  __device__ __forceinline__ Right right() const { return {pipeline.right(n, 0)}; }
  __device__ __forceinline__ void release(unsigned step) const {
    if constexpr (releases_by_lane) {
      pipeline.ring().release_by_lane(step);
      __syncwarp();
      if (Operands::cluster > 1 && lane_index() == 0)
        pipeline.ring().empty(step).arrive_at(cute::block_rank_in_cluster() ^ 1);
    } else {
      pipeline.ring().template release<Operands::cluster>(step);
    }
    __syncwarp();  // or the compiler takes the warp for diverged from here on
  }

  /// Returns with this step's matmuls under way, and the step before it finished.
  template <bool First = false>
  __device__ __forceinline__ void start_step(Sums& sums) {
    pipeline.ring().wait_full(n);
    if constexpr (First) {
      wgmma_fence(sums);
    } else {
      wgmma_fence();
    }
#pragma unroll
    for (int k = 0; k < panel; k += 16) {
      start_mma<Operands::types>(sums, describe<left_order>(left(), 0, k),
                                 describe<right_order>(right(), 0, k), !First || k > 0);
    }
    wgmma_commit();
    if constexpr (!First) {
      wgmma_wait<1>();
      release(n - 1);
    }
    ++n;
  }

  __device__ __forceinline__ void start_steps_until(Sums& sums, unsigned end) {
#pragma unroll 1
    while (static_cast<int>(end - n) > 0) start_step(sums);
  }

  /// Spreads the pieces of `finish` evenly between the steps, so that the other warpgroup's matmuls cover
  /// each. The last few steps come after `prepare`, and give its loads time to arrive.
  template <int Pieces, class Finish, class Prepare>
  __device__ __forceinline__ void multiply_async(Sums& sums, unsigned steps, bool holding, Finish finish,
                                                 Prepare prepare) {
    const unsigned first = n;
    const unsigned spread = steps - min(steps / 4, 4U);
    start_step<true>(sums);
    // One test for all pieces, or the compiler keeps whatever any of them writes alive through all.
    if (holding) {
#pragma unroll
      for (int piece = 0; piece < Pieces; ++piece) {
        finish(piece);
        start_steps_until(sums, first + min(1 + (piece + 1) * spread / Pieces, spread));
      }
    }
    prepare();
    start_steps_until(sums, first + steps);
    wgmma_wait<0>(sums);
    release(n - 1);
  }

  __device__ __forceinline__ void multiply_sync(Sums& sums, int steps, const Operands& operands, int row) {
    sums = {};
    [[maybe_unused]] Accumulator<tile_cols / 2> part{};
    RowScales next = row_scales(operands, row, 0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++n) {
      n = uniform(n);  // or the descriptors pass through ordinary registers
      const RowScales scales = next;
      next = row_scales(operands, row, step + 1);
      pipeline.ring().wait_full(n);
      if constexpr (instruction == Instruction::mma_sync) {
        add_mma<Operands::types, left_order, right_order>(sums, left(), left_row(), right(), scales);
        release(n);
      } else {
        add_promoted<Operands::types, left_order>(sums, part, left(), left_row(), right(), scales,
                                                  [&] { release(n); });
      }
    }
  }

  __device__ __forceinline__ void skip(int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      pipeline.ring().wait_full(n);
      release(n++);
    }
  }
};

template <Instruction instruction, class Operands, class Epilogue>
__device__ __forceinline__ void consume_tiles(const Operands& operands, const Epilogue& epilogue,
                                              Pipeline pipeline, int warp) {
  constexpr bool overlaps = instruction == Instruction::wgmma && !Operands::promotes;
  const Staging staging{pipeline.staging(warp)};
  Mainloop<instruction, Operands> mainloop{pipeline, warp};
  Sums sums;
  typename Epilogue::Held held;
  Place place{};
  bool holding = false;
  const auto finish = [&](int piece)
                          __attribute__((always_inline)) { epilogue.finish(piece, held, place, staging); };
  const auto finish_all = [&]() __attribute__((always_inline)) {
#pragma unroll
    for (int piece = 0; piece < Epilogue::pieces; ++piece) finish(piece);
    holding = false;
  };

  for (unsigned turn = 0;; ++turn) {
    __syncwarp();
    const Tile tile = pipeline.queue().receive(turn);
    const int steps = uniform(tile.steps);
    const bool used = warp / 4 * panel < uniform(tile.rows);
    const auto prepare = [&]() __attribute__((always_inline)) {
      place = {uniform(tile.group), uniform(tile.row) + warp * warp_rows, uniform(tile.col)};
      epilogue.prepare(held, place, staging);
    };
    if (used) {
      if constexpr (overlaps) {
        mainloop.template multiply_async<Epilogue::pieces>(sums, steps, holding, finish, prepare);
      } else {
        prepare();
        mainloop.multiply_sync(sums, steps, operands, place.row);
      }
      epilogue.hold(held, sums, place, staging);
      holding = true;
      if constexpr (!overlaps) finish_all();
    } else {
      if (overlaps && holding) finish_all();
      if (steps == 0) break;
      mainloop.skip(steps);
    }
  }
  staging.make_room<0>();
}

}  // namespace sheaf::cuda::gemm
