// With the states and their gradients known, chunks are independent. Summed over a key head's value heads:
//
//   D = Γ ⊙ dO Uᵀ,                      dQ = e dO Sᵀ + D K
//   G = -Γ ⊙ dV Uᵀ, strictly lower,     dK = -e dV Sᵀ + G K + d U dS'ᵀ + Gᵀ K + Dᵀ Q
//
// The two lines begin alike, so one warpgroup takes the query side and one the key side of the same code.

#include "cuda/delta/block_storage.cuh"
#include "cuda/delta/decay_gradient.cuh"
#include "cuda/delta/group_product.cuh"
#include "cuda/delta/launch.cuh"

namespace sheaf::cuda::delta {
namespace {

constexpr int group_threads = 128;
constexpr int threads = 2 * group_threads;

using Square = Accumulator<chunk_size>;

/// One value head of one chunk.
struct Step {
  int index;  ///< of the chunk
  Chunk chunk;
  bool continues;  ///< whether its document has a further chunk
  int head;
};

template <int Size>
struct Memory {
  using Rows = SharedTile<chunk_size, Size>;
  using State = SharedTile<Size, Size>;
  static constexpr int tile_bytes = 8 * Rows::bytes + 2 * State::bytes;
  static constexpr int bytes = tile_bytes + 2 * sizeof(ChunkGates) + sizeof(GateTerms);

  std::uint32_t base = dynamic_shared();
  int stage = 0;  ///< the next step's rows and gates arrive in the other

  /// Q, then K.
  __device__ __forceinline__ Rows keys(int side) const { return {base + side * Rows::bytes}; }
  /// dO, dV, then U.
  __device__ __forceinline__ Rows rows(int which) const { return keys(2 + 3 * stage + which); }
  /// D, then G, in the place of the rows.
  __device__ __forceinline__ SharedTile<chunk_size, chunk_size> weights(int side) const {
    return {rows(side).base};
  }
  /// Sᵀ, then dS'ᵀ.
  __device__ __forceinline__ State state(int which) const { return {keys(8).base + which * State::bytes}; }
  __device__ __forceinline__ ChunkGates& gates() const {
    return (&shared_at<ChunkGates>(base + tile_bytes))[stage];
  }
  __device__ __forceinline__ GateTerms& terms() const {
    return shared_at<GateTerms>(base + bytes - sizeof(GateTerms));
  }
  __device__ __forceinline__ Memory other() const { return {base, stage ^ 1}; }

  __device__ __forceinline__ static void load(Rows tile, const MatrixOf<Bf16>& from, int head,
                                              const Chunk& chunk) {
    load_tile_async<threads>(tile, &from(chunk.first_row, head * Size), from.stride, chunk.length,
                             static_cast<int>(threadIdx.x));
  }

  __device__ __forceinline__ void load_rows(const Pass& pass, const Step& step) const {
    load(rows(0), pass.d_out, step.head, step.chunk);
    load(rows(1), pass.scratch.d_activated, 2 * pass.key_heads() + step.head, step.chunk);
    load(rows(2), pass.saved.updates, step.head, step.chunk);
    if (threadIdx.x >= warp_size) return;  // the first warp may have been reading the old gates until now
    __syncwarp();
    const auto* from =
        reinterpret_cast<const float4*>(pass.saved.gates + pass.chunk_head(step.index, step.head));
    for (unsigned i = threadIdx.x; i < sizeof(ChunkGates) / 16; i += warp_size) {
      copy_async(shared_address(&gates()) + i * 16, from + i);
    }
  }

  __device__ __forceinline__ void load_states(const Pass& pass, const Step& step) const {
    const int row = step.chunk.first_row;
    load_blocks_async<threads>(state(0), pass.saved.states + pass.state_offset(row, step.head),
                               FullBlocks{Size / 8}, step.chunk.index > 0);
    load_blocks_async<threads>(state(1),
                               pass.scratch.d_states + pass.state_offset(row + chunk_size, step.head),
                               FullBlocks{Size / 8}, step.continues);
  }
};

/// A warp's 16 rows of one side, through the value heads of one chunk and key head.
template <int Size, bool Wgmma>
class Side {
 public:
  __device__ __forceinline__ void start(const Memory<Size>& memory) {
    Group::template set<Order::k_major>(gram_, memory.keys(side_), memory.keys(1));
    Group::commit();
    Group::wait(gram_);
  }

  /// The paths from row to row.
  __device__ __forceinline__ void add_rows(const Memory<Size>& memory) {
    Square paths;
    Group::template set<Order::k_major>(paths, memory.rows(side_), memory.rows(2));
    Group::commit();
    const float* decays = memory.gates().log2_decay;
    const float row_decays[2] = {decays[row(0)], decays[row(1)]};
    Group::wait(paths);

    GateTerms& terms = memory.terms();
    arriving_[0] = arriving_[1] = 0.0F;
#pragma unroll
    for (int i = 0; i < Square::size; ++i) {
      const int half = i / 2 % 2;
      const int distance = row(half) - Square::col(i);
      const float2 pair = column_pair(decays, i & ~1);
      const float decay = fast_exp2(row_decays[half] - (i % 2 == 0 ? pair.x : pair.y));
      const float weight = distance > 0 ? paths.value[i] * decay : 0.0F;
      if (distance == 0 && side_ == 1) terms.own[row(half)] = paths.value[i];
      weights_.value[i] += distance == 0 && side_ == 0 ? paths.value[i] : weight;
      paths.value[i] = weight * gram_.value[i];
      arriving_[half] += paths.value[i];
    }
    const float2 leaving = column_sums(paths);
    reinterpret_cast<float2*>(terms.leaving[warp_])[lane_index()] = {sign() * leaving.x, sign() * leaving.y};
  }

  /// The paths through the states.
  __device__ __forceinline__ void add_states(const Memory<Size>& memory) {
    GateTerms& terms = memory.terms();
    const float2 read =
        add_through(memory, memory.rows(side_), memory.state(0), memory.gates().from_start, sign());
    store_row_sums(terms.arriving[side_], {read.x + sign() * arriving_[0], read.y + sign() * arriving_[1]});
    if (side_ == 1) {
      store_row_sums(terms.kept,
                     add_through(memory, memory.rows(2), memory.state(1), memory.gates().to_end, 1.0F));
    } else {
      const float passing = overlap_of_states(memory);
      if (lane_index() == 0) terms.passing[warp_] = passing;
    }
  }

  /// Adds the products with D and G, goes back through the L2 norm and stores the result.
  __device__ __forceinline__ void finish(const Pass& pass, const Memory<Size>& memory, const Step& step,
                                         int key_head) {
    const int head = side_ * pass.key_heads() + key_head;
    const float* factors =
        pass.saved.key_factors + (Index{step.index} * 2 * pass.key_heads() + head) * chunk_size;
    const float row_factors[2] = {factors[row(0)], factors[row(1)]};
#pragma unroll
    for (int i = 0; i < Square::size; ++i) weights_.value[i] *= sign();
    store_accumulator(memory.weights(side_), first_row(), 0, weights_);
    Group::share_tiles();
    add_weighted<Order::k_major>(memory.weights(side_), memory.keys(1));
    if (side_ == 1) {
      add_weighted<Order::k_minor>(memory.weights(1), memory.keys(1));
      add_weighted<Order::k_minor>(memory.weights(0), memory.keys(0));
    }

    // The norm removes the part along the vector itself, whose squared length is 1 for k and 1 / Size for q.
    const auto tile = memory.keys(side_);
    const float2 along = row_products(tile, sum_);
    const float scale = side_ == 0 ? Size : 1.0F;
    const float parts[2] = {scale * lane_sum<4>(along.x), scale * lane_sum<4>(along.y)};
    for_each_entry(tile, [&](int i, float key) {
      sum_.value[i] = row_factors[i / 2 % 2] * (sum_.value[i] - parts[i / 2 % 2] * key);
    });
    __syncthreads();
    store_accumulator(tile, first_row(), 0, sum_);
    __syncthreads();
    const MatrixOf<Bf16>& to = pass.scratch.d_activated;
    store_tile<group_threads>(&to(step.chunk.first_row, head * Size), to.stride, tile, step.chunk.length,
                              static_cast<int>(threadIdx.x % group_threads));
    __syncthreads();
  }

 private:
  using Group = GroupProduct<Wgmma>;
  using Rows = typename Memory<Size>::Rows;

  __device__ __forceinline__ float sign() const { return side_ == 0 ? 1.0F : -1.0F; }
  __device__ __forceinline__ int first_row() const { return warp_ % 4 * 16; }
  /// A lane has entries in two rows.
  __device__ __forceinline__ int row(int half) const { return first_row() + Square::row(2 * half); }

  /// Calls `visit(i, entry)` with the tile's entry at the place of each accumulator index `i`.
  template <class Visit>
  __device__ __forceinline__ void for_each_entry(Rows tile, Visit visit) const {
#pragma unroll
    for (int col = 0; col < Size; col += 16) {
      const Fragment f = load_fragment<Order::k_major>(tile, first_row(), col);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 pair = unpack_bf16(f.word[j]);
        visit(col / 2 + 2 * j, pair.x);
        visit(col / 2 + 2 * j + 1, pair.y);
      }
    }
  }

  /// This lane's shares of its two rows' dot products.
  __device__ __forceinline__ float2 row_products(Rows tile, const Accumulator<Size>& other) const {
    float sums[4] = {};
    for_each_entry(tile, [&](int i, float entry) { sums[i % 4] = fmaf(entry, other.value[i], sums[i % 4]); });
    return {sums[0] + sums[1], sums[2] + sums[3]};
  }

  __device__ __forceinline__ void store_row_sums(float* to, float2 shares) const {
    const float sums[2] = {lane_sum<4>(shares.x), lane_sum<4>(shares.y)};
    if (lane_index() % 4 != 0) return;
    to[row(0)] = sums[0];
    to[row(1)] = sums[1];
  }

  /// Adds `left` times a state with scaled rows, and returns that term's `row_products` with q or k.
  __device__ __forceinline__ float2 add_through(const Memory<Size>& memory, Rows left,
                                                typename Memory<Size>::State state, const float* decays,
                                                float sign) {
    Accumulator<Size> term;
    Group::template set<Order::k_minor>(term, left, state);
    Group::commit();
    const float factors[2] = {sign * decays[row(0)], sign * decays[row(1)]};
    Group::wait(term);
#pragma unroll
    for (int i = 0; i < term.size; ++i)
      sum_.value[i] = fmaf(factors[i / 2 % 2], term.value[i], sum_.value[i]);
    const float2 products = row_products(memory.keys(side_), term);
    return {factors[0] * products.x, factors[1] * products.y};
  }

  template <Order order>
  __device__ __forceinline__ void add_weighted(SharedTile<chunk_size, chunk_size> weights, Rows keys) {
    const auto left = Operand<chunk_size>::template load<order>(weights, first_row());
    Group::template add<Order::k_minor>(sum_, left, keys);
    Group::commit();
    Group::wait(sum_);
  }

  __device__ __forceinline__ float overlap_of_states(const Memory<Size>& memory) const {
    float sums[4] = {};
#pragma unroll 4
    for (int first = 0; first < Memory<Size>::State::bytes; first += group_threads * 16) {
      const auto state = shared_at<Packed<8>>(memory.state(0).base + first + threadIdx.x * 16);
      const auto gradient = shared_at<Packed<8>>(memory.state(1).base + first + threadIdx.x * 16);
#pragma unroll
      for (int c = 0; c < 8; ++c) sums[c % 4] = fmaf(state[c], gradient[c], sums[c % 4]);
    }
    return lane_sum<warp_size>(sums[0] + sums[1] + sums[2] + sums[3]);
  }

  int warp_ = warp_index();
  int side_ = warp_ / 4;  ///< 0 for queries, 1 for keys
  Square gram_;           ///< Q Kᵀ or K Kᵀ
  Square weights_{};      ///< D or -G
  Accumulator<Size> sum_{};
  float arriving_[2];
};

template <int Size, bool Wgmma>
__global__ void __launch_bounds__(threads, 1) chunk_backward_kernel(const __grid_constant__ Pass pass) {
  const int chunks = pass.table.first_chunk[pass.table.slots];
  const int items = chunks * pass.key_heads();
  const int group = pass.group();
  const int stride = static_cast<int>(gridDim.x);
  for (Index i = pass.chunk_head(chunks, static_cast<int>(blockIdx.x * threads + threadIdx.x));
       i < pass.chunk_head(pass.scratch.a_log.count, 0); i += stride * threads) {
    pass.scratch.a_log.values[i] = pass.scratch.dt_bias.values[i] = 0.0F;
  }
  if (static_cast<int>(blockIdx.x) >= items) return;

  const auto first_step = [&](int item) {
    const int index = min(item / pass.key_heads(), chunks - 1);
    const bool continues = pass.table.chunks[min(index + 1, chunks - 1)].index > 0 && index + 1 < chunks;
    return Step{index, pass.table.chunks[index], continues, item % pass.key_heads() * group};
  };
  Memory<Size> memory;
  Step step = first_step(static_cast<int>(blockIdx.x));
  memory.load_rows(pass, step);
  memory.load_states(pass, step);
  for (int item = static_cast<int>(blockIdx.x); item < items; item += stride) {
    const int key_head = item % pass.key_heads();
    const Step next_item = first_step(item + stride);
    memory.load(memory.keys(0), pass.saved.keys, key_head, step.chunk);
    memory.load(memory.keys(1), pass.saved.keys, pass.key_heads() + key_head, step.chunk);
    commit_copies();
    Side<Size, Wgmma> side;
    for (int h = 0; h < group; ++h) {
      const bool is_last = h + 1 == group;
      const bool has_next = !is_last || item + stride < items;
      const Step next = is_last ? next_item : Step{step.index, step.chunk, step.continues, step.head + 1};
      if (has_next) memory.other().load_rows(pass, next);
      commit_copies();

      // Newest first, the groups in flight are the next rows, then the keys or else these states.
      h == 0 ? wait_copies<1>() : wait_copies<2>();
      GroupProduct<Wgmma>::share_tiles();
      if (h == 0) side.start(memory);
      side.add_rows(memory);
      wait_copies<1>();
      GroupProduct<Wgmma>::share_tiles();
      side.add_states(memory);
      __syncthreads();

      if (has_next) memory.load_states(pass, next);
      commit_copies();
      if (threadIdx.x < warp_size) {
        store_gate_gradients(pass, memory.terms(), memory.gates(), step.index, step.chunk, step.head);
      }
      if (is_last) break;
      memory = memory.other();
      step = next;
    }
    side.finish(pass, memory, step, key_head);
    memory = memory.other();
    step = next_item;
  }
}

}  // namespace

void chunk_backward(const Context& context, const Pass& pass) {
  with_form(context, pass, [&](auto size, auto wgmma) {
    launch(chunk_backward_kernel<size, wgmma>, context,
           {context.multiprocessors, threads, Memory<size>::bytes}, pass, "Sheaf::Delta::chunk_backward");
  });
}

}  // namespace sheaf::cuda::delta
