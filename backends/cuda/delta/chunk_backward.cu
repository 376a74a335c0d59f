// With the states and their gradients known, chunks are independent. Summed over a key head's value heads:
//
//   D = Γ ⊙ dO Uᵀ,                      dQ = e dO Sᵀ + D K
//   G = -Γ ⊙ dV Uᵀ, strictly lower,     dK = -e dV Sᵀ + G K + d U dS'ᵀ + Gᵀ K + Dᵀ Q
//
// The two lines begin alike, so one warpgroup takes the query side and one the key side of the same code.

#include "cuda/delta/chunk_inputs.cuh"
#include "cuda/delta/group_product.cuh"

namespace sheaf::cuda::delta {
namespace {

constexpr int threads = 2 * warpgroup_size;

using Square = Accumulator<chunk_size>;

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
    float own[2] = {};
#pragma unroll
    for (int i = 0; i < Square::size; ++i) {
      const int half = i / 2 % 2;
      const int distance = row(half) - Square::col(i);
      const float2 pair = column_pair(decays, i & ~1);
      const float decay = fast_exp2(row_decays[half] - (i % 2 == 0 ? pair.x : pair.y));
      const float weight = distance > 0 ? paths.value[i] * decay : 0.0F;
      if (distance == 0) own[half] = paths.value[i];
      weights_.value[i] += distance == 0 && side_ == 0 ? paths.value[i] : weight;
      paths.value[i] = weight * gram_.value[i];
      arriving_[half] += paths.value[i];
    }
    if (side_ == 1 && lane_index() % 4 == lane_index() / 8) {  // these lanes hold the diagonal
      terms.own[row(0)] = own[0];
      terms.own[row(1)] = own[1];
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

  /// After the last head's `add_rows`.
  __device__ __forceinline__ void share_weights(const Memory<Size>& memory) const {
    Square weights;
#pragma unroll
    for (int i = 0; i < Square::size; ++i) weights.value[i] = sign() * weights_.value[i];
    store_accumulator(memory.weights(side_), first_row(), 0, weights);
  }

  /// Adds the products with D and G, goes back through the L2 norm, and leaves the result in `rows(side)`.
  __device__ __forceinline__ void finish(const Memory<Size>& memory) {
    const float row_factors[2] = {memory.key_factors(side_)[row(0)], memory.key_factors(side_)[row(1)]};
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
    store_accumulator(memory.rows(side_), first_row(), 0, sum_);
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
    for (int first = 0; first < Memory<Size>::State::bytes; first += warpgroup_size * 16) {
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

/// Empty slots have no share in the gates' parameters.
__device__ __forceinline__ void clear_empty_chunks(const Pass& pass, int chunks) {
  const Index end = pass.chunk_head(pass.scratch.a_log.count, 0);
  for (Index i = pass.chunk_head(chunks, 0) + blockIdx.x * threads + threadIdx.x; i < end;
       i += gridDim.x * threads) {
    pass.scratch.a_log.values[i] = pass.scratch.dt_bias.values[i] = 0.0F;
  }
}

/// A block takes every so-manyth pair of a chunk and a key head. Its first thread starts all copies.
template <int Size, bool Wgmma>
__global__ void __launch_bounds__(threads, 1)
    chunk_backward_kernel(const __grid_constant__ ChunkArguments<Size> arguments) {
  const Pass& pass = arguments.pass;
  const int chunks = pass.table.first_chunk[pass.table.slots];
  const int items = chunks * pass.key_heads();
  const int group = pass.group();
  const int stride = static_cast<int>(gridDim.x);
  clear_empty_chunks(pass, chunks);
  if (static_cast<int>(blockIdx.x) >= items) return;

  const bool copies = threadIdx.x == 0;
  Memory<Size> memory;
  Item item(pass, static_cast<int>(blockIdx.x), chunks);
  if (copies) {
    memory.init_barriers();
    memory.load_keys(arguments, item);
    memory.load_rows(arguments, item, item.key_head * group);
    memory.load_states(arguments, item, item.key_head * group);
  }
  __syncthreads();
  for (int index = static_cast<int>(blockIdx.x), done = 0; index < items; index += stride, ++done) {
    const bool has_next_item = index + stride < items;
    const Item next_item(pass, has_next_item ? index + stride : index, chunks);
    Side<Size, Wgmma> side;
    memory.keys_full().wait(done % 2);
    side.start(memory);
    for (int h = 0;; ++h, memory = memory.next()) {
      const int head = item.key_head * group + h;
      const bool is_last = h + 1 == group;
      const bool loads = copies && (!is_last || has_next_item);
      const Item next = is_last ? next_item : item;
      const int next_head = is_last ? next_item.key_head * group : head + 1;

      memory.wait_rows();
      side.add_rows(memory);
      if (is_last) side.share_weights(memory);
      if (loads) {
        wait_stores();
        memory.next().load_rows(arguments, next, next_head);
        if (is_last) memory.prefetch_keys(arguments, next);
      }
      memory.wait_states();
      side.add_states(memory);
      __syncthreads();
      if (loads) memory.load_states(arguments, next, next_head);
      if (warp_index() == 0)
        store_gate_gradients(pass, memory.terms(), memory.gates(), item.chunk, item.span, head);
      if (is_last) break;
    }
    side.finish(memory);
    publish_shared();
    __syncthreads();
    if (copies && has_next_item) memory.load_keys(arguments, next_item);
    if (copies) memory.store_results(arguments, item);
    memory = memory.next();
    item = next_item;
  }
  wait_stores();
}

}  // namespace

void chunk_backward(const Context& context, const Pass& pass) {
  with_form(context, pass, [&](auto size, auto wgmma) {
    launch(chunk_backward_kernel<size, wgmma>, context,
           {context.multiprocessors, threads, Memory<size>::bytes}, ChunkArguments<size>::of(pass),
           "Sheaf::Delta::chunk_backward");
  });
}

}  // namespace sheaf::cuda::delta
