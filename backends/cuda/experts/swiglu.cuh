#pragma once

#include "cuda/device/swiglu.cuh"
#include "cuda/experts/slot_gemm.cuh"

// What the epilogues of SwiGLU and of its derivative share.

namespace sheaf::cuda::experts {

/// Half of a warp's rows, in whole cache lines: lines that leave in parts are slower to write.
using Box = SharedTile<gemm::warp_rows / 2, gemm::panel>;

/// Half of a box's columns across a warp, in four words for each lane. It is one piece of an epilogue.
struct Strip {
  static constexpr int cols = Box::cols / 2;

  std::uint32_t word[4];

  __device__ __forceinline__ static int half_of_rows(int piece) { return piece / 2 % 2; }
  __device__ __forceinline__ static int box_row(int piece) { return half_of_rows(piece) * Box::rows; }
  __device__ __forceinline__ static int box_col(int piece) { return piece / 4 * Box::cols; }

  __device__ __forceinline__ static Strip of(const gemm::Rounded& values, int piece) {
    const Fragment* from = values.block + (box_col(piece) + piece % 2 * cols) / 16;
    const int half = half_of_rows(piece);
    return {{from[0].word[half], from[0].word[half + 2], from[1].word[half], from[1].word[half + 2]}};
  }

  __device__ __forceinline__ void store(Box box, int piece) const {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0,%1,%2,%3};" ::"r"(word[0]), "r"(word[1]),
                 "r"(word[2]), "r"(word[3]),
                 "r"(box.address(0, piece % 2 * cols, lane_index() % 8, lane_index() / 8 * 8))
                 : "memory");
  }
};

/// This lane's strip of the gate's projection. That of up lies a warp's width further on.
__device__ __forceinline__ uint4* saved_at(const Projections& projections, gemm::Place place, int piece) {
  const int slot = place.row + (projections.first != nullptr ? __ldg(projections.first) : 0);
  const Index before = Index{slot} * projections.cols + Index{place.col} * gemm::warp_rows;  // values of each
  return static_cast<uint4*>(projections.data) + before / 4 + piece * 2 * warp_size + lane_index();
}

inline CUtensorMap box_map(const Matrix& matrix, Index groups) {
  return gemm::grouped_map(matrix, groups, Box::rows, Box::cols);
}

/// Calls `function(clamps)` with a compile-time constant, since the plain epilogues have no time to spare.
template <class Function>
void with_clamps(ClampedSwiglu kind, Function function) {
  kind.limit > 0 ? function(std::true_type{}) : function(std::false_type{});
}

/// Of a lane's two rows, one in each half of the warp's rows.
struct RoutingWeights {
  float of[2];

  __device__ __forceinline__ void load(const float* prob, gemm::Place place) {
    of[0] = prob[place.row + gemm::Sums::row(0)];
    of[1] = prob[place.row + gemm::Sums::row(2)];
  }
};

}  // namespace sheaf::cuda::experts
