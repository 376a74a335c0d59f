#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "cuda/gemm/pipeline.cuh"

// What epilogues are made of. Each warp finishes its own rows, so none waits for another.

namespace sheaf::cuda::gemm {

/// A warp's part of a tile.
using Sums = Accumulator<tile_cols>;

/// Where a warp's sums belong.
struct Place {
  int group;
  int row;
  int col;
};

/// The sums in 16 bits each, which leaves room in the registers for the next tile's.
struct Rounded {
  Fragment block[tile_cols / 16];

  __device__ __forceinline__ void take(const Sums& sums) {
#pragma unroll
    for (int i = 0; i < tile_cols / 16; ++i) block[i] = sums.fragment(i * 16);
  }
};

/// A warp's shared memory for output on its way to device memory by TMA.
struct Staging {
  /// Two boxes of this size can be under way at once.
  static constexpr int half = Pipeline::staging_bytes / 2;

  std::uint32_t base;

  /// Waits until all but the last `Pending` calls of `send` have been read.
  template <int Pending>
  __device__ __forceinline__ void make_room() const {
    wait_stores<Pending>();
    __syncwarp();
  }

  /// Once the whole warp has written its boxes, one lane calls `store`.
  template <class Store>
  __device__ __forceinline__ void send(Store store) const {
    publish_shared();
    __syncwarp();
    if (cute::elect_one_sync()) {
      store();
      commit_stores();
    }
  }
};

inline CUtensorMap rows_map(const Matrix& out) { return grouped_map(out, 1, warp_rows, panel); }

/// Stores a panel of bf16 columns, whose blocks are `block(i)`. Each `turn` must follow the one before it.
template <class Block>
__device__ __forceinline__ void store_panel(int turn, const CUtensorMap& out, int row, int col,
                                            Staging staging, Block block) {
  const SharedTile<warp_rows, panel> box{staging.base + turn % 2 * Staging::half};
  staging.make_room<1>();
#pragma unroll
  for (int i = 0; i < panel / 16; ++i) store_fragment(box, 0, i * 16, block(i));
  staging.send([&] { store_box(out, col, row, 0, box.base); });
}

/// Likewise for panel `index` of a tile.
__device__ __forceinline__ void store_panel(int index, const Rounded& values, const CUtensorMap& out,
                                            Place place, Staging staging) {
  store_panel(index, out, place.row, place.col + index * panel, staging,
              [&](int i) { return values.block[index * panel / 16 + i]; });
}

/// The plain epilogue.
struct StoreRows {
  static constexpr int pieces = tile_cols / panel;
  using Held = Rounded;

  CUtensorMap out;

  __device__ __forceinline__ void prepare(Held&, Place, Staging) const {}
  __device__ __forceinline__ void hold(Held& held, const Sums& sums, Place, Staging) const {
    held.take(sums);
  }
  __device__ __forceinline__ void finish(int piece, const Held& held, Place place, Staging staging) const {
    store_panel(piece, held, out, place, staging);
  }
};

}  // namespace sheaf::cuda::gemm
