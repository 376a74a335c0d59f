// From a document's last chunk to its first:
//
//   dU = d K dS' + Pᵀ dO,    dV = Mᵀ dU,    dS = e_63 dS' + Qᵀ e dO - Kᵀ e dV

#include "cuda/delta/scan.cuh"

namespace sheaf::cuda::delta {
namespace {

template <int Size>
using BackwardStage = Stage<Size, SharedTile<chunk_size, Size>>;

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
__device__ __forceinline__ void scan_document(const Pass& pass, const Document& document, int head) {
  using Inputs = BackwardStage<Size>;
  using Group = GroupProduct<Wgmma>;
  const int warp = warp_index();
  const int key_head = head / pass.group();
  const int last = (document.length - 1) / chunk_size;

  const auto start_loading = [&](int index) {
    const Inputs stage(index);
    const Place place(document, index);
    stage.start_loading(pass, place, head, key_head);
    load_tile_async<Inputs::threads>(stage.values, pass.d_out.row(place.first_row) + head * Size,
                                     pass.d_out.stride, place.length, static_cast<int>(threadIdx.x));
    commit_copies();
  };
  const auto store_results = [&](int index) {
    store_rows(pass.scratch.d_activated, (2 * pass.key_heads() + head) * Size, Place(document, index),
               Inputs::result(index % 2));
  };

  start_loading(last);
  Accumulator<Size> d_state{};
  for (int index = last; index >= 0; --index) {
    const Inputs stage(index);
    const Operand<Size> after(d_state);
    wait_copies();
    Group::share_tiles();

    Columns d_updates;
    Group::template set<Order::k_major>(d_updates, after, stage.k);
    Group::commit();
    if (index > 0) start_loading(index - 1);
    if (index < last) store_results(index + 1);
    const auto d_out = Operand<chunk_size>::template load<Order::k_minor>(stage.values, warp * 16);
    const Operand<chunk_size> decayed_d_out(scaled(widened(d_out), stage.from_start()));
    Group::wait(d_updates);

    decay_state(d_state, stage.from_start());
    d_updates = scaled(d_updates, stage.to_end());
    Group::template add<Order::k_minor>(d_updates, d_out, stage.scores);
    Group::template add<Order::k_minor>(d_state, decayed_d_out, stage.q);
    Group::commit();
    if (index < last) {
      const int next_row = Place(document, index + 1).first_row;
      store_state(pass.scratch.d_states + pass.state_offset(next_row, head), after, warp);
    }
    Group::wait(d_updates, d_state);

    const Operand<chunk_size> d_updates_operand(d_updates);
    Columns d_values;
    Group::template set<Order::k_minor>(d_values, d_updates_operand, stage.solver);
    Group::commit();
    Group::wait(d_values);

    Columns d_prediction = scaled(d_values, stage.from_start());
#pragma unroll
    for (int i = 0; i < Columns::size; ++i) d_prediction.value[i] = -d_prediction.value[i];
    const Operand<chunk_size> d_prediction_operand(d_prediction);
    Group::template add<Order::k_minor>(d_state, d_prediction_operand, stage.k);
    Group::commit();
    store_transposed(Inputs::result(index % 2), Operand<chunk_size>(d_values), warp);
    Group::wait(d_state);
  }
  __syncthreads();
  store_results(0);
}

template <int Size, bool Wgmma>
__global__ void __launch_bounds__(BackwardStage<Size>::threads, 1)
    scan_backward_kernel(const __grid_constant__ Pass pass) {
  for_each_document(
      pass, [&](const Document& document, int head) { scan_document<Size, Wgmma>(pass, document, head); });
}

}  // namespace

void scan_backward(const Context& context, const Pass& pass) {
  with_form(context, pass, [&](auto size, auto wgmma) {
    using Inputs = BackwardStage<size>;
    const Grid grid{scan_blocks(context, pass), Inputs::threads, 2 * Inputs::bytes + 2 * Inputs::Keys::bytes};
    launch(scan_backward_kernel<size, wgmma>, context, grid, pass, "Sheaf::Delta::scan_backward");
  });
}

}  // namespace sheaf::cuda::delta
