// From a document's last chunk to its first:
//
//   dU = d K dS' + Pᵀ dO,    dV = Mᵀ dU,    dS = e_63 dS' + Qᵀ e dO - Kᵀ e dV

#include "cuda/delta/scan.cuh"

namespace sheaf::cuda::delta {
namespace {

template <int Size>
using BackwardWalker = Walker<Size, Direction::backward>;

__device__ __forceinline__ Columns widened(const Operand<chunk_size>& operand) {
  Columns columns;
#pragma unroll
  for (int i = 0; i < Columns::size; i += 2) {
    const float2 pair = unpack_bf16(operand.block[i / 8].word[i % 8 / 2]);
    columns.value[i] = pair.x;
    columns.value[i + 1] = pair.y;
  }
  return columns;
}

template <int Size, bool Wgmma>
__device__ __forceinline__ void scan_chunk(BackwardWalker<Size>& walker, Accumulator<Size>& d_state) {
  using Group = GroupProduct<Wgmma>;
  using Left = Operand<chunk_size>;
  const Operand<Size> after(d_state);
  const Stage<Size> stage = walker.enter(after);

  Columns d_updates;
  Group::template set<Order::k_major>(d_updates, after, stage.k());
  Group::commit();
  const Left d_out = Left::load<Order::k_minor>(stage.values(), walker.warp() * 16);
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
  store_transposed(stage.result(0), Left(d_values), walker.warp());
  Group::wait(d_state);
}

template <int Size, bool Wgmma>
__global__ void __launch_bounds__(BackwardWalker<Size>::threads, 1)
    scan_backward_kernel(const __grid_constant__ ScanArguments<Size> arguments) {
  BackwardWalker<Size> walker(arguments);
  walker.for_each_document([&](int chunks) {
    Accumulator<Size> d_state{};
    for (int step = 0; step < chunks; ++step) scan_chunk<Size, Wgmma>(walker, d_state);
  });
}

}  // namespace

void scan_backward(const Context& context, const Pass& pass) {
  with_form(context, pass, [&](auto size, auto wgmma) {
    const ScanArguments<size> arguments{pass,
                                        RowMap::of(pass.saved.keys),
                                        RowMap::of(pass.d_out),
                                        {RowMap::of(pass.scratch.d_activated, 2 * pass.shape.key_width())},
                                        StateMap<size, 16>::of(pass.scratch.d_states, pass.shape)};
    launch(scan_backward_kernel<size, wgmma>, context, BackwardWalker<size>::grid(context, pass), arguments,
           "Sheaf::Delta::scan_backward");
  });
}

}  // namespace sheaf::cuda::delta
