// From a document's last chunk to its first:
//
//   dU = d K dS' + Pᵀ dO,    dV = Mᵀ dU,    dS = e_63 dS' + Qᵀ e dO - Kᵀ e dV

#include "cuda/delta/output_norm.cuh"
#include "cuda/delta/scan.cuh"

namespace sheaf::cuda::delta {
namespace {

template <int Size>
using BackwardWalker = Walker<Size, Direction::backward>;

using BackwardWalk = Walk<Direction::backward>;

/// Goes back through the gated norm before the scan, and writes dV after it.
template <int Size>
class Assistant {
 public:
  __device__ __forceinline__ Assistant(const Pass& pass, int head, Strip<Size> strip)
      : pass_(pass), head_(head), strip_(strip), norm_(pass, strip.col) {}

  /// The slots of each batch of rows are filled again as soon as they are read, by a group of copies of their
  /// own.
  __device__ __forceinline__ void fill(const BackwardWalk& walk, int step, Stage<Size> stage) {
    if (step >= walk.steps) return;
    const Span next = walk.has(step + 1) ? walk.span(step + 1) : Span{};
    const Span own = walk.has(step) ? walk.span(step) : Span{};
    const float own_factor = next_factor_;
    const int own_row = strip_.first_row + strip_.col / 8 % rows;
    next_factor_ = 0.0F;
    if (own_row < next.length)
      next_factor_ =
          pass_.saved.out_factors[pass_.chunk_head(walk.chunk(step + 1), head_) * chunk_size + own_row];

    Lines inputs[3] = {strip_.of(pass_.out, next, head_), strip_.of(pass_.projected, next, z_head()),
                       strip_.of(pass_.d_out, next, head_)};
    Lines d_raw = strip_.of(pass_.d_out, own, head_);
    Lines d_z = strip_.of(pass_.d_projected, own, z_head());
#pragma unroll 1
    for (int first = 0; first < rows; first += batch) {
      wait_copies<rows / batch - 1>();
      Packed<8> in[batch][3];
#pragma unroll
      for (int i = 0; i < 3 * batch; ++i) in[i / 3][i % 3] = strip_.slot(3 * first + i);
#pragma unroll
      for (int i = 0; i < 3 * batch; ++i) {
        if (next.length > 0) strip_.fetch(3 * first + i, inputs[i % 3], i / 3);
      }
      commit_copies();
#pragma unroll
      for (Lines& lines : inputs) lines = lines.from(batch);
      if (step < 0) continue;

      typename OutputNorm<Size>::Gradients gradients[batch];
#pragma unroll
      for (int r = 0; r < batch; ++r) {
        const float factor = __shfl_sync(all_lanes, own_factor, first + r, Strip<Size>::lanes);
        gradients[r] = norm_.backward(in[r][0], factor, in[r][1], in[r][2], d_weights_);
      }
#pragma unroll
      for (int r = 0; r < batch; ++r) {
        strip_.of(stage.values(), first + r) = gradients[r].raw;
        d_raw.store(r, gradients[r].raw);
        d_z.store(r, gradients[r].z);
      }
      d_raw = d_raw.from(batch);
      d_z = d_z.from(batch);
    }
  }

  __device__ __forceinline__ void empty(const BackwardWalk& walk, int step, Stage<Size> stage) const {
    if (!walk.has(step)) return;
    strip_.copy_out(stage.values(),
                    strip_.of(pass_.d_projected, walk.span(step), 2 * pass_.key_heads() + head_));
  }

  /// Writes the block's share of the gradient of the norm's weights. The stages are no longer in use.
  __device__ __forceinline__ void finish() const {
    const unsigned thread = threadIdx.x % warpgroup_size;
    float* shares = &shared_at<float>(Stage<Size>{dynamic_shared()}.out().base);
#pragma unroll
    for (int c = 0; c < 8; ++c) shares[thread * 8 + c] = d_weights_[c];
    sync_named(1, warpgroup_size);
    if (thread >= Size) return;
    float sum = 0.0F;
    for (unsigned i = thread; i < warpgroup_size * 8; i += Size) sum += shares[i];
    pass_.scratch.norm.values[blockIdx.x * Size + thread] = sum;
  }

 private:
  static constexpr int rows = Strip<Size>::rows;
  static constexpr int batch = 2;
  static_assert(3 * rows <= Strip<Size>::slot_count);

  /// Among the heads of the projection.
  __device__ __forceinline__ int z_head() const {
    return 2 * pass_.key_heads() + pass_.value_heads() + head_;
  }

  const Pass& pass_;
  int head_;
  Strip<Size> strip_;
  OutputNorm<Size> norm_;
  float d_weights_[8]{};
  float next_factor_ = 0.0F;  ///< each of a row's lanes has that of another row of the strip
};

/// Also writes the gradient of the state after the chunk to `saved`, unless that is null.
template <int Size, bool Wgmma>
__device__ __forceinline__ void scan_chunk(Stage<Size> stage, int warp, Accumulator<Size>& d_state,
                                           Bf16* saved) {
  using Group = GroupProduct<Wgmma>;
  using Left = Operand<chunk_size>;
  const Operand<Size> after(d_state);

  Columns d_updates;
  Group::template set<Order::k_major>(d_updates, after, stage.k());
  Group::commit();
  if (saved != nullptr) store_state(saved, warp * 16, after);
  const Left d_out = Left::load<Order::k_minor>(stage.values(), warp * 16);
  const Left decayed_d_out(scaled(widened(d_out), stage.from_start()));
  Group::wait(d_updates);

  d_updates = scaled(d_updates, stage.to_end());
  decay_state(d_state, stage.from_start());
  Group::template add<Order::k_minor>(d_updates, d_out, stage.scores());
  Group::commit();
  Group::template add<Order::k_minor>(d_state, decayed_d_out, stage.q());
  Group::commit();
  Group::template wait<1>(d_updates);

  Columns d_values;
  Group::template set<Order::k_minor>(d_values, Left(d_updates), stage.solver());
  Group::commit();
  Group::wait(d_values, d_state);

  Columns d_prediction = scaled(d_values, stage.from_start());
#pragma unroll
  for (int i = 0; i < Columns::size; ++i) d_prediction.value[i] = -d_prediction.value[i];
  Group::template add<Order::k_minor>(d_state, Left(d_prediction), stage.k());
  Group::commit();
  store_transposed(stage.values(), Left(d_values), warp);
  Group::wait(d_state);
}

template <int Size, bool Wgmma>
__global__ void __launch_bounds__(BackwardWalker<Size>::threads, 1)
    scan_backward_kernel(const __grid_constant__ ScanArguments arguments) {
  const BackwardWalker<Size> walker(arguments);
  if (!walker.scans()) return walker.template assist<Assistant<Size>>();
  walker.scan([&](const BackwardWalk& walk, int step, Stage<Size> stage, Accumulator<Size>& d_state) {
    Bf16* saved = step > 0 ? arguments.pass.d_state(walk.span(step).first_row, walker.head()) : nullptr;
    scan_chunk<Size, Wgmma>(stage, walker.warp(), d_state, saved);
  });
}

}  // namespace

void scan_backward(const Context& context, const Pass& pass) {
  with_form(context, pass, [&](auto size, auto wgmma) {
    const ScanArguments arguments{pass, RowMap::of(pass.saved.keys)};
    launch(scan_backward_kernel<size, wgmma>, context, BackwardWalker<size>::grid(pass), arguments,
           "Sheaf::Delta::scan_backward");
  });
}

}  // namespace sheaf::cuda::delta
