#pragma once

#include "cuda/delta/block_storage.cuh"
#include "cuda/delta/elementwise.cuh"
#include "cuda/delta/group_product.cuh"
#include "cuda/delta/launch.cuh"

// What the two scans share. A block walks one document for one value head, and works on transposes: each warp
// keeps 16 rows of Sᵀ in its accumulators, and every left operand comes from its own registers. So warps meet
// only once a chunk, when they swap the two stages of inputs.

namespace sheaf::cuda::delta {

/// A transposed [value, row] quantity of a chunk.
using Columns = Accumulator<chunk_size>;

/// One chunk of a document.
struct Place {
  int chunk;
  int first_row;
  int length;

  __device__ __forceinline__ Place(const Document& document, int index)
      : chunk(document.first_chunk + index),
        first_row(document.first_row + index * chunk_size),
        length(min(document.length - index * chunk_size, chunk_size)) {}
};

/// One chunk's inputs in shared memory. `Values` is the tile for V or dO.
template <int Size, class Values>
struct Stage {
  using Keys = SharedTile<chunk_size, Size>;
  using Square = SharedTile<chunk_size, chunk_size>;
  static constexpr int threads = Size / 16 * warp_size;
  static constexpr int bytes = 2 * Keys::bytes + 2 * Square::bytes + Values::bytes + 1024;

  Keys q;
  Keys k;
  Square solver;
  Square scores;
  Values values;
  std::uint32_t decays;

  __device__ __forceinline__ explicit Stage(int index)
      : q{dynamic_shared() + index % 2 * bytes},
        k{q.base + Keys::bytes},
        solver{k.base + Keys::bytes},
        scores{solver.base + Square::bytes},
        values{scores.base + Square::bytes},
        decays(values.base + Values::bytes) {}

  /// After both stages lie the tiles that carry results to device memory.
  __device__ __forceinline__ static Keys result(int index) {
    return {dynamic_shared() + 2 * bytes + index * Keys::bytes};
  }

  __device__ __forceinline__ const float* from_start() const { return &shared_at<float>(decays); }
  __device__ __forceinline__ const float* to_end() const { return from_start() + chunk_size; }

  /// All but `values`.
  __device__ __forceinline__ void start_loading(const Pass& pass, const Place& place, int head,
                                                int key_head) const {
    const int thread = static_cast<int>(threadIdx.x);
    const MatrixOf<Bf16>& keys = pass.saved.keys;
    const Bf16* queries = keys.row(place.first_row) + key_head * Size;
    load_tile_async<threads>(q, queries, keys.stride, place.length, thread);
    load_tile_async<threads>(k, queries + pass.shape.key_width(), keys.stride, place.length, thread);
    const Index item = pass.chunk_head(place.chunk, head);
    load_blocks_async<threads>(solver, pass.saved.triangles[item].solver, LowerBlocks{});
    load_blocks_async<threads>(scores, pass.saved.triangles[item].scores, LowerBlocks{});
    static_assert(offsetof(ChunkGates, from_start) == 0 && offsetof(ChunkGates, to_end) == chunk_size * 4);
    if (thread < 2 * chunk_size / 4) {
      copy_async(decays + thread * 16, reinterpret_cast<const float4*>(pass.saved.gates + item) + thread);
    }
  }
};

/// Multiplies column j by `factors[j]`.
__device__ __forceinline__ Columns scaled(Columns columns, const float* factors) {
#pragma unroll
  for (int i = 0; i < Columns::size; i += 2) {
    const float2 pair = column_pair(factors, i);
    columns.value[i] *= pair.x;
    columns.value[i + 1] *= pair.y;
  }
  return columns;
}

template <int Size>
__device__ __forceinline__ void decay_state(Accumulator<Size>& state, const float* from_start) {
  const float factor = from_start[chunk_size - 1];
#pragma unroll
  for (int i = 0; i < state.size; ++i) state.value[i] *= factor;
}

template <int Size>
__device__ __forceinline__ void store_state(Bf16* to, const Operand<Size>& state, int warp) {
#pragma unroll
  for (int b = 0; b < Size / 16; ++b) store_blocks(to, FullBlocks{Size / 8}, 2 * warp, 2 * b, state.block[b]);
}

/// Stores a warp's [value, row] operand into a [row, value] tile.
template <class Tile>
__device__ __forceinline__ void store_transposed(Tile tile, const Operand<chunk_size>& operand, int warp) {
#pragma unroll
  for (int b = 0; b < chunk_size / 16; ++b)
    store_fragment<Order::k_minor>(tile, warp * 16, b * 16, operand.block[b]);
}

/// Writes a head's columns of one chunk.
template <int Size>
__device__ __forceinline__ void store_rows(const MatrixOf<Bf16>& to, Index first_col, const Place& place,
                                           SharedTile<chunk_size, Size> tile) {
  store_tile<Size / 16 * warp_size>(to.row(place.first_row) + first_col, to.stride, tile, place.length,
                                    static_cast<int>(threadIdx.x));
}

/// Calls `scan(document, head)` for this block's documents.
template <class Scan>
__device__ __forceinline__ void for_each_document(const Pass& pass, Scan scan) {
  const int heads = pass.value_heads();
  const int head = static_cast<int>(blockIdx.x) % heads;
  for (int rank = static_cast<int>(blockIdx.x) / heads; rank < pass.table.slots;
       rank += static_cast<int>(gridDim.x) / heads) {
    const Document document = pass.saved.documents[rank];
    if (document.length == 0) return;
    scan(document, head);
  }
}

/// Enough blocks for the hardware to balance them, but not one for each of many slots that are often empty.
inline Index scan_blocks(const Context& context, const Pass& pass) {
  const Index ranks = ceil_div(8 * context.multiprocessors, pass.shape.value_heads);
  return std::min(pass.table.slots, ranks) * pass.shape.value_heads;
}

}  // namespace sheaf::cuda::delta
