#pragma once

#include "cuda/delta/bulk_copy.cuh"
#include "cuda/delta/elementwise.cuh"
#include "cuda/delta/group_product.cuh"
#include "cuda/delta/launch.cuh"
#include "cuda/delta/triangle.cuh"

// What the two scans share. A block walks one document for one value head, and works on transposes: each warp
// keeps 16 rows of Sᵀ in its accumulators, and every left operand comes from its own registers. So warps meet
// only once a chunk, when they swap the two stages of inputs and results.

namespace sheaf::cuda::delta {

/// A transposed [value, row] quantity of a chunk.
using Columns = Accumulator<chunk_size>;

enum class Direction : std::uint8_t { forward, backward };

template <int Size>
struct ScanArguments {
  Pass pass;
  RowMap keys;
  RowMap values;      ///< raw v, or dO
  RowMap results[2];  ///< U and O, or dV alone
  StateMap<Size, 16> states;
};

/// One chunk's inputs and results in shared memory.
template <int Size>
struct Stage {
  using Rows = SharedTile<chunk_size, Size>;
  using Square = SharedTile<chunk_size, chunk_size>;
  static constexpr int tile_bytes = 5 * Rows::bytes + 2 * Square::bytes;
  static constexpr int decay_bytes = 2 * chunk_size * sizeof(float);

  std::uint32_t tiles;
  std::uint32_t decays;
  Barrier full;

  __device__ __forceinline__ Rows rows(int index) const { return {tiles + index * Rows::bytes}; }
  __device__ __forceinline__ Rows q() const { return rows(0); }
  __device__ __forceinline__ Rows k() const { return rows(1); }
  __device__ __forceinline__ Rows values() const { return rows(2); }
  __device__ __forceinline__ Rows result(int index) const { return rows(3 + index); }
  __device__ __forceinline__ Square solver() const { return {rows(5).base}; }
  __device__ __forceinline__ Square scores() const { return {solver().base + Square::bytes}; }
  __device__ __forceinline__ const float* from_start() const { return &shared_at<float>(decays); }
  __device__ __forceinline__ const float* to_end() const { return from_start() + chunk_size; }
};

/// Takes a block through its documents' chunks, and moves their inputs, results and states.
template <int Size, Direction direction>
class Walker {
  using State = SharedTile<Size, Size>;
  static constexpr int tile_bytes = 2 * Stage<Size>::tile_bytes + State::bytes;
  static constexpr int results = direction == Direction::forward ? 2 : 1;

 public:
  static constexpr int threads = Size / 16 * warp_size;
  static constexpr int shared_bytes = tile_bytes + 2 * (Stage<Size>::decay_bytes + Barrier::bytes);

  /// Enough blocks for the hardware to balance them, but not one for each of many slots that are often empty.
  static Grid grid(const Context& context, const Pass& pass) {
    const Index ranks = ceil_div(8 * context.multiprocessors, pass.shape.value_heads);
    return {std::min(pass.table.slots, ranks) * pass.shape.value_heads, threads, shared_bytes};
  }

  __device__ __forceinline__ explicit Walker(const ScanArguments<Size>& arguments) : arguments_(arguments) {
    if (threadIdx.x < 2) {
      stage(threadIdx.x).full.init(3);
      publish_barriers();
    }
    __syncthreads();
  }

  __device__ __forceinline__ int head() const { return head_; }
  __device__ __forceinline__ int warp() const { return warp_; }

  /// Calls `scan(chunks)` for each document, which calls `enter` for each chunk.
  template <class Scan>
  __device__ __forceinline__ void for_each_document(Scan scan) {
    const Pass& pass = arguments_.pass;
    for (int rank = static_cast<int>(blockIdx.x) / pass.value_heads(); rank < pass.table.slots;
         rank += static_cast<int>(gridDim.x) / pass.value_heads()) {
      document_ = pass.saved.documents[rank];
      if (document_.length == 0) break;
      chunks_ = (document_.length + chunk_size - 1) / chunk_size;
      step_ = 0;
      if (copies()) start_loading(0, turn_);
      scan(chunks_);
      publish_shared();
      __syncthreads();
      if (copies()) store_results();
    }
    wait_stores();
  }

  /// Takes the state that the scan has reached, and returns the next chunk's stage once it is full. It starts
  /// to store that state and the last results, and to load the chunk after.
  __device__ __forceinline__ Stage<Size> enter(const Operand<Size>& state) {
    wait_stores();
    __syncwarp();
#pragma unroll
    for (int b = 0; b < Size / 16; ++b) store_fragment(state_tile(), warp_ * 16, b * 16, state.block[b]);
    wait_copies();
    publish_shared();
    __syncwarp();
    if (step_ > 0) store_state();
    __syncthreads();
    if (copies()) {
      if (step_ + 1 < chunks_) start_loading(step_ + 1, turn_ + 1);
      if (step_ > 0) store_results();
    }
    __syncwarp();
    const Stage<Size> current = stage(turn_);
    current.full.wait(turn_ / 2 % 2);
    ++step_;
    ++turn_;
    return current;
  }

 private:
  __device__ __forceinline__ static Stage<Size> stage(unsigned turn) {
    const std::uint32_t decays = dynamic_shared() + tile_bytes;
    return {dynamic_shared() + turn % 2 * Stage<Size>::tile_bytes,
            decays + turn % 2 * Stage<Size>::decay_bytes,
            Barrier{decays + 2 * Stage<Size>::decay_bytes}[turn % 2]};
  }

  __device__ __forceinline__ static State state_tile() {
    return {dynamic_shared() + 2 * Stage<Size>::tile_bytes};
  }

  __device__ __forceinline__ int index(int step) const {
    return direction == Direction::forward ? step : chunks_ - 1 - step;
  }

  __device__ __forceinline__ Span span(int step) const {
    const int before = index(step) * chunk_size;
    return {document_.first_row + before, min(document_.length - before, chunk_size)};
  }

  /// The last warpgroup starts the copies, each of its warps for another tile, while the first has the tensor
  /// cores to itself.
  __device__ __forceinline__ bool copies() const { return warp_ >= Size / 16 - 4; }
  __device__ __forceinline__ int role() const { return warp_ % 4; }

  __device__ __forceinline__ void start_loading(int step, unsigned turn) const {
    const Pass& pass = arguments_.pass;
    const Stage<Size> to = stage(turn);
    if (role() < 3 && lane_index() == 0) {
      const RowMap& map = role() == 2 ? arguments_.values : arguments_.keys;
      to.full.arrive_expecting(Stage<Size>::Rows::bytes);
      map.load(to.rows(role()), span(step), role() == 2 ? head_ : key_head_ + role() * pass.key_heads(),
               to.full);
    }
    const Index item = pass.chunk_head(document_.first_chunk + index(step), head_);
    const unsigned thread = threadIdx.x % warpgroup_size;
    load_triangle_async<warpgroup_size>(to.solver(), pass.saved.triangles[item].solver, thread);
    load_triangle_async<warpgroup_size>(to.scores(), pass.saved.triangles[item].scores, thread);
    static_assert(offsetof(ChunkGates, from_start) == 0 && offsetof(ChunkGates, to_end) == chunk_size * 4);
    if (thread < Stage<Size>::decay_bytes / 16) {
      copy_async(to.decays + thread * 16, reinterpret_cast<const float4*>(pass.saved.gates + item) + thread);
    }
    commit_copies();
  }

  __device__ __forceinline__ void store_results() const {
    const int result = 3 - role();
    if (result >= results || lane_index() != 0) return;
    arguments_.results[result].store(stage(turn_ - 1).result(result), span(step_ - 1), head_);
    commit_stores();
  }

  /// Each warp stores its own rows, so the one tile needs no barrier.
  __device__ __forceinline__ void store_state() const {
    if (lane_index() != 0) return;
    const int row = span(direction == Direction::forward ? step_ : step_ - 1).first_row;
    arguments_.states.store(state_tile(), arguments_.states.place(arguments_.pass, row, head_), warp_ * 16);
    commit_stores();
  }

  const ScanArguments<Size>& arguments_;
  int warp_ = warp_index();
  int head_ = static_cast<int>(blockIdx.x) % arguments_.pass.value_heads();
  int key_head_ = head_ / arguments_.pass.group();
  Document document_;
  int chunks_;
  int step_;           ///< chunks done, of this document
  unsigned turn_ = 0;  ///< and of all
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

/// Stores a warp's [value, row] operand into a [row, value] tile.
template <class Tile>
__device__ __forceinline__ void store_transposed(Tile tile, const Operand<chunk_size>& operand, int warp) {
#pragma unroll
  for (int b = 0; b < chunk_size / 16; ++b) {
    store_fragment<Order::k_minor>(tile, warp * 16, b * 16, operand.block[b]);
  }
}

}  // namespace sheaf::cuda::delta
