#pragma once

#include "cuda/delta/bulk_copy.cuh"
#include "cuda/delta/decay_gradient.cuh"
#include "cuda/delta/launch.cuh"

// The shared memory of `chunk_backward`, and the copies that fill and empty it.

namespace sheaf::cuda::delta {

template <int Size>
struct ChunkArguments {
  using States = StateMap<Size, Size * Size / panel_cols>;

  Pass pass;
  RowMap keys;
  RowMap d_out;
  RowMap d_activated;
  RowMap updates;
  States states;
  States d_states;

  static ChunkArguments of(const Pass& pass) {
    return {pass,
            RowMap::of(pass.saved.keys),
            RowMap::of(pass.d_out),
            RowMap::of(pass.scratch.d_activated),
            RowMap::of(pass.saved.updates),
            States::of(pass.saved.states, pass.shape),
            States::of(pass.scratch.d_states, pass.shape)};
  }
};

/// One key head of one chunk.
struct Item {
  int chunk;
  int key_head;
  Span span;
  int before;  ///< chunks of its document before it
  int after;   ///< positive if there is one after it

  __device__ __forceinline__ Item(const Pass& pass, int index, int chunks)
      : chunk(index / pass.key_heads()), key_head(index % pass.key_heads()) {
    const Chunk* own = pass.table.chunks + chunk;
    span = {own->first_row, own->length};
    before = own->index;
    after = chunk + 1 < chunks ? own[1].index : 0;
  }
};

/// A step is one value head of an item. Its rows, gates and terms alternate between two stages.
template <int Size>
struct Memory {
  using Rows = SharedTile<chunk_size, Size>;
  using State = SharedTile<Size, Size>;
  using Weights = SharedTile<chunk_size, chunk_size>;
  using Arguments = ChunkArguments<Size>;

  struct Small {
    ChunkGates gates[2];
    GateTerms terms[2];
    float key_factors[2][chunk_size];
    std::uint64_t barriers[4];
  };

  static constexpr int tile_bytes = 8 * Rows::bytes + 2 * State::bytes + 2 * Weights::bytes;
  static constexpr int bytes = tile_bytes + sizeof(Small);

  unsigned step = 0;

  __device__ __forceinline__ Memory next() const { return {step + 1}; }

  /// Q, then K.
  __device__ __forceinline__ static Rows keys(int side) { return {dynamic_shared() + side * Rows::bytes}; }
  /// dO, dV, then U.
  __device__ __forceinline__ Rows rows(int which) const { return keys(2 + 3 * (step % 2) + which); }
  /// Sᵀ, then dS'ᵀ.
  __device__ __forceinline__ static State state(int which) { return {keys(8).base + which * State::bytes}; }
  /// D, then G.
  __device__ __forceinline__ static Weights weights(int side) {
    return {state(2).base + side * Weights::bytes};
  }
  __device__ __forceinline__ ChunkGates& gates() const { return small().gates[step % 2]; }
  __device__ __forceinline__ GateTerms& terms() const { return small().terms[step % 2]; }
  __device__ __forceinline__ static const float* key_factors(int side) { return small().key_factors[side]; }

  __device__ __forceinline__ static Barrier keys_full() {
    return {weights(2).base + unsigned{offsetof(Small, barriers)}};
  }
  __device__ __forceinline__ void wait_rows() const { rows_full().wait(step / 2 % 2); }
  __device__ __forceinline__ void wait_states() const { states_full().wait(step % 2); }

  // One thread calls the rest.

  __device__ __forceinline__ static void init_barriers() {
    for (unsigned i = 0; i < 4; ++i) keys_full()[i].init(1);
    publish_barriers();
    publish_shared();
  }

  __device__ __forceinline__ static void load_keys(const Arguments& from, const Item& item) {
    constexpr int factor_bytes = sizeof(Small::key_factors[0]);
    keys_full().arrive_expecting(2 * (Rows::bytes + factor_bytes));
    from.keys.load(keys(0), item.span, item.key_head, keys_full());
    from.keys.load(keys(1), item.span, from.pass.key_heads() + item.key_head, keys_full());
    const float* factors =
        from.pass.saved.key_factors + from.pass.key_factors_offset(item.chunk, item.key_head);
    load_bytes(shared_address(key_factors(0)), factors, 2 * factor_bytes, keys_full());
  }

  /// The keys have one stage only, so the next ones wait in L2.
  __device__ __forceinline__ static void prefetch_keys(const Arguments& from, const Item& item) {
    from.keys.template prefetch<Size>(item.span, item.key_head);
    from.keys.template prefetch<Size>(item.span, from.pass.key_heads() + item.key_head);
  }

  __device__ __forceinline__ void load_rows(const Arguments& from, const Item& item, int head) const {
    const Barrier full = rows_full();
    full.arrive_expecting(3 * Rows::bytes + sizeof(ChunkGates));
    load_bytes(shared_address(&gates()), from.pass.saved.gates + from.pass.chunk_head(item.chunk, head),
               sizeof(ChunkGates), full);
    from.d_out.load(rows(0), item.span, head, full);
    from.d_activated.load(rows(1), item.span, 2 * from.pass.key_heads() + head, full);
    from.updates.load(rows(2), item.span, head, full);
  }

  __device__ __forceinline__ static void load_states(const Arguments& from, const Item& item, int head) {
    const int place = from.states.place(from.pass, item.span.first_row, head);
    states_full().arrive_expecting(2 * State::bytes);
    from.states.load(state(0), item.before > 0 ? place : -1, states_full());
    from.d_states.load(state(1), item.after > 0 ? place + from.pass.value_heads() : -1, states_full());
  }

  /// The gradients of q and k, which lie in the place of dO and dV.
  __device__ __forceinline__ void store_results(const Arguments& to, const Item& item) const {
    to.d_activated.store(rows(0), item.span, item.key_head);
    to.d_activated.store(rows(1), item.span, to.pass.key_heads() + item.key_head);
    commit_stores();
  }

 private:
  __device__ __forceinline__ static Small& small() { return shared_at<Small>(weights(2).base); }
  __device__ __forceinline__ static Barrier states_full() { return keys_full()[1]; }
  __device__ __forceinline__ Barrier rows_full() const { return keys_full()[2 + step % 2]; }
};

}  // namespace sheaf::cuda::delta
