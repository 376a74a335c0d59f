#include "cuda/delta/output_norm.cuh"
#include "cuda/delta/scan.cuh"

namespace sheaf::cuda::delta {
namespace {

template <int Size>
using ForwardWalker = Walker<Size, Direction::forward>;

using ForwardWalk = Walk<Direction::forward>;

/// Convolves v before the scan, and applies the gated norm after it. Each half ends with one group of copies,
/// so its own inputs are in once only the other's are pending.
template <int Size>
class Assistant {
 public:
  __device__ __forceinline__ Assistant(const Pass& pass, int head, Strip<Size> strip)
      : pass_(pass), head_(head), strip_(strip), norm_(pass, strip.col) {
#pragma unroll
    for (int c = 0; c < 8; ++c)
      strip.template slot<Taps>(tap_slots + c) = load_taps(pass, value_head() * Size + strip.col + c);
  }

  __device__ __forceinline__ void fill(const ForwardWalk& walk, int step, Stage<Size> stage) const {
    wait_copies<1>();
    if (walk.has(step)) convolve(stage);
    if (walk.has(step + 1)) {
      const auto v = strip_.of(pass_.projected, walk.span(step + 1), value_head());
      const bool has_history = step >= 0 || strip_.first_row > 0;
#pragma unroll
      for (int r = -conv_history; r < rows; ++r) strip_.fetch(v_slots + r, v, r, r >= 0 || has_history);
    }
    commit_copies();
  }

  __device__ __forceinline__ void empty(const ForwardWalk& walk, int step, Stage<Size> stage) const {
    wait_copies<1>();
    if (walk.has(step)) {
      strip_.copy_out(stage.values(), strip_.of(pass_.saved.updates, walk.span(step), head_));
      normalise(walk, step, stage);
    }
    if (walk.has(step + 1)) {
      const auto z = strip_.of(pass_.projected, walk.span(step + 1), value_head() + pass_.value_heads());
#pragma unroll
      for (int r = 0; r < rows; ++r) strip_.fetch(r, z, r);
    }
    commit_copies();
  }

  __device__ __forceinline__ void finish() const {}

 private:
  static constexpr int rows = Strip<Size>::rows;
  static constexpr int batch = 4;                      ///< rows whose sums across lanes overlap
  static constexpr int v_slots = rows + conv_history;  ///< after those of z and of v's history
  static constexpr int tap_slots = v_slots + rows;
  static_assert(tap_slots + 8 <= Strip<Size>::slot_count);

  /// Among the heads of the projection.
  __device__ __forceinline__ int value_head() const { return 2 * pass_.key_heads() + head_; }

  __device__ __forceinline__ void convolve(Stage<Size> stage) const {
    Taps taps[8];
#pragma unroll
    for (int c = 0; c < 8; ++c) taps[c] = strip_.template slot<Taps>(tap_slots + c);
    Packed<8> v[conv_history + rows];
#pragma unroll
    for (int r = 0; r <= conv_history; ++r) v[r] = strip_.slot(v_slots - conv_history + r);
#pragma unroll
    for (int r = 0; r < rows; ++r) {
      if (r + 1 < rows) v[r + conv_taps] = strip_.slot(v_slots + r + 1);
      float values[8] = {};
#pragma unroll
      for (int j = conv_history; j >= 0; --j) {
#pragma unroll
        for (int c = 0; c < 8; ++c) values[c] = fmaf(taps[c].half[j], v[r + conv_history - j][c], values[c]);
      }
#pragma unroll
      for (int c = 0; c < 8; ++c) values[c] = Silu(values[c]).value;
      strip_.of(stage.values(), r) = Packed<8>::round(values);
    }
  }

  __device__ __forceinline__ void normalise(const ForwardWalk& walk, int step, Stage<Size> stage) const {
    const auto out = strip_.of(pass_.out, walk.span(step), head_);
    float* saved = pass_.saved.out_factors + pass_.chunk_head(walk.chunk(step), head_) * chunk_size;
#pragma unroll 1
    for (int first = 0; first < rows; first += batch) {
      const Lines to = out.from(first);
      Packed<8> raw[batch];
      Packed<8> z[batch];
      float factors[batch];
#pragma unroll
      for (int r = 0; r < batch; ++r) {
        raw[r] = strip_.of(stage.out(), first + r);
        z[r] = strip_.slot(first + r);
      }
#pragma unroll
      for (int r = 0; r < batch; ++r) factors[r] = norm_.inverse_rms(raw[r], pass_.shape.norm_eps);
#pragma unroll
      for (int r = 0; r < batch; ++r) to.store(r, norm_.forward(raw[r], factors[r], z[r]));
      if (strip_.col == 0) {
        *reinterpret_cast<float4*>(saved + strip_.first_row + first) = {factors[0], factors[1], factors[2],
                                                                        factors[3]};
      }
    }
  }

  const Pass& pass_;
  int head_;
  Strip<Size> strip_;
  OutputNorm<Size> norm_;
};

/// Also writes the state before the chunk to `saved`, unless that is null.
template <int Size, bool Wgmma>
__device__ __forceinline__ void scan_chunk(Stage<Size> stage, int warp, Accumulator<Size>& state,
                                           Bf16* saved) {
  using Group = GroupProduct<Wgmma>;
  const Operand<Size> before(state);
  if (saved != nullptr) store_state(saved, warp * 16, before);

  Columns residual;
  Columns out;
  Group::template set<Order::k_major>(residual, before, stage.k());
  Group::template set<Order::k_major>(out, before, stage.q());
  Group::commit();
  Group::wait(residual, out);
  const Columns values = widened(Operand<chunk_size>::load<Order::k_minor>(stage.values(), warp * 16));

  // U = M (V - e K S)
  residual = scaled(residual, stage.from_start());
#pragma unroll
  for (int i = 0; i < Columns::size; ++i) residual.value[i] = values.value[i] - residual.value[i];
  Columns updates;
  Group::template set<Order::k_major>(updates, Operand<chunk_size>(residual), stage.solver());
  Group::commit();
  out = scaled(out, stage.from_start());
  decay_state(state, stage.from_start());
  Group::wait(updates);

  // O = e Q S + P U,  S' = e_63 S + Kᵀ d U
  const Operand<chunk_size> plain(updates);
  const Operand<chunk_size> decayed(scaled(updates, stage.to_end()));
  Group::template add<Order::k_major>(out, plain, stage.scores());
  Group::commit();
  Group::template add<Order::k_minor>(state, decayed, stage.k());
  Group::commit();
  store_transposed(stage.values(), plain, warp);
  Group::template wait<1>(out);
  store_transposed(stage.out(), Operand<chunk_size>(out), warp);
  Group::wait(state);
}

template <int Size, bool Wgmma>
__global__ void __launch_bounds__(ForwardWalker<Size>::threads, 1)
    scan_forward_kernel(const __grid_constant__ ScanArguments arguments) {
  const ForwardWalker<Size> walker(arguments);
  if (!walker.scans()) return walker.template assist<Assistant<Size>>();
  const Pass& pass = arguments.pass;
  const Stretches stretches = Stretches::of(pass);
  walker.scan([&](const ForwardWalk& walk, int step, Stage<Size> stage, Accumulator<Size>& state) {
    const int place = step > 0 ? stretches.saved_place(walk.chunk(step)) : -1;
    Bf16* saved = place < 0 ? nullptr : pass.saved.states + pass.state_offset(place, walker.head());
    scan_chunk<Size, Wgmma>(stage, walker.warp(), state, saved);
  });
}

}  // namespace

void scan_forward(const Context& context, const Pass& pass) {
  with_form(context, pass, [&](auto size, auto wgmma) {
    const ScanArguments arguments{pass, RowMap::of(pass.saved.keys)};
    launch(scan_forward_kernel<size, wgmma>, context, ForwardWalker<size>::grid(pass), arguments,
           "Sheaf::Delta::scan_forward");
  });
}

}  // namespace sheaf::cuda::delta
