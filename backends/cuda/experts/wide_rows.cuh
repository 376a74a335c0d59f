#pragma once

#include "cuda/device/warp_mma.cuh"
#include "cuda/experts/kernels.hpp"

namespace sheaf::cuda::experts {

/// The columns in one load of 16 bytes.
inline constexpr int lane_cols = 8;

struct WideRows {
  MatrixOf<Bf16> values;
  const std::int32_t* list;
  int halves;

  WideRows(const Dispatch& dispatch, const Wide& wide)
      : values(typed<Bf16>(wide.values)),
        list(wide.kind == Wide::Kind::rows ? dispatch.row_of_slot : nullptr),
        halves(wide.kind == Wide::Kind::halves ? 2 : 1) {}

  /// Null for padding.
  __device__ __forceinline__ const Bf16* row(int half, int slot) const {
    const Index index = list != nullptr ? list[slot] : half * (values.rows / 2) + slot;
    return index >= 0 ? values.row(index) : nullptr;
  }

  __device__ __forceinline__ Fragment load(const Bf16* row, int col) const {
    return bits_as<Fragment>(
        row != nullptr && col < values.cols ? __ldg(reinterpret_cast<const uint4*>(row + col)) : uint4{});
  }
};

}  // namespace sheaf::cuda::experts
