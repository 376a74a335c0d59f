#include "cuda/delta/scan.cuh"

namespace sheaf::cuda::delta {
namespace {

/// The tile of raw values starts this many rows before its chunk, for the convolution.
constexpr int lead_rows = 8;

template <int Size>
using RawValues = SharedTile<lead_rows + chunk_size, Size>;

template <int Size>
using ForwardStage = Stage<Size, RawValues<Size>>;

/// A view of a tile that starts some rows down.
template <class Tile>
struct Shifted {
  Tile tile;
  unsigned rows;

  __device__ __forceinline__ std::uint32_t address(unsigned block_row, unsigned block_col, unsigned row,
                                                   unsigned col) const {
    return tile.address(block_row, block_col, row + rows, col);
  }
};

/// Vᵀ for a warp's 16 channels. A lane has two neighbouring rows, and needs the two pairs before them.
template <int Size>
__device__ __forceinline__ Columns convolve(RawValues<Size> raw, const Taps (&taps)[2], int warp) {
  Columns values;
#pragma unroll
  for (int row = 0; row < chunk_size; row += 16) {
    Fragment pairs[3];
#pragma unroll
    for (unsigned back = 0; back < 3; ++back) {
      pairs[back] =
          load_fragment<Order::k_minor>(Shifted<RawValues<Size>>{raw, lead_rows - 2 * back}, warp * 16, row);
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float2 own = unpack_bf16(pairs[0].word[j]);
      const float2 before = unpack_bf16(pairs[1].word[j]);
      const float oldest = unpack_bf16(pairs[2].word[j]).y;
      values.value[row / 2 + 2 * j] = taps[j % 2].activate(oldest, before.x, before.y, own.x);
      values.value[row / 2 + 2 * j + 1] = taps[j % 2].activate(before.x, before.y, own.x, own.y);
    }
  }
  return values;
}

template <int Size, bool Wgmma>
__device__ __forceinline__ void scan_document(const Pass& pass, const Document& document, int head) {
  using Inputs = ForwardStage<Size>;
  using Group = GroupProduct<Wgmma>;
  const int warp = warp_index();
  const int key_head = head / pass.group();
  const int first_channel = (2 * pass.key_heads() + head) * Size;
  const int chunks = (document.length + chunk_size - 1) / chunk_size;

  const auto start_loading = [&](int index) {
    const Inputs stage(index);
    const Place place(document, index);
    stage.start_loading(pass, place, head, key_head);
    const Index stride = pass.projected.stride;
    const Bf16* from = pass.projected.row(place.first_row - lead_rows) + first_channel;
    const int first = index == 0 ? lead_rows : lead_rows - (conv_taps - 1);
    for_each_vector<Inputs::threads, RawValues<Size>>(static_cast<int>(threadIdx.x), [&](int row, int col) {
      copy_async(stage.values.address(row, col), from + row * stride + col,
                 row >= first && row < lead_rows + place.length);
    });
    commit_copies();
  };
  const auto store_results = [&](int index) {
    const Place place(document, index);
    store_rows(pass.saved.updates, head * Size, place, Inputs::result(index % 2));
    store_rows(pass.saved.raw_out, head * Size, place, Inputs::result(2 + index % 2));
  };

  start_loading(0);
  const Taps taps[2] = {Taps::load(pass, first_channel + warp * 16 + Columns::row(0)),
                        Taps::load(pass, first_channel + warp * 16 + Columns::row(2))};
  Accumulator<Size> state{};
  for (int index = 0; index < chunks; ++index) {
    const Inputs stage(index);
    const Operand<Size> before(state);
    wait_copies();
    Group::share_tiles();

    Columns residual;
    Columns out;
    Group::template set<Order::k_major>(residual, before, stage.k);
    Group::template set<Order::k_major>(out, before, stage.q);
    Group::commit();
    if (index + 1 < chunks) start_loading(index + 1);
    if (index > 0) store_results(index - 1);
    const Columns values = convolve<Size>(stage.values, taps, warp);
    Group::wait(residual, out);

    // U = M (V - e K S)
    residual = scaled(residual, stage.from_start());
#pragma unroll
    for (int i = 0; i < Columns::size; ++i) residual.value[i] = values.value[i] - residual.value[i];
    const Operand<chunk_size> residual_operand(residual);
    Columns updates;
    Group::template set<Order::k_major>(updates, residual_operand, stage.solver);
    Group::commit();
    if (index > 0) {
      store_state(pass.saved.states + pass.state_offset(Place(document, index).first_row, head), before,
                  warp);
    }
    out = scaled(out, stage.from_start());
    decay_state(state, stage.from_start());
    Group::wait(updates);

    // O = e Q S + P U,  S' = e_63 S + Kᵀ d U
    const Operand<chunk_size> plain(updates);
    const Operand<chunk_size> decayed(scaled(updates, stage.to_end()));
    store_transposed(Inputs::result(index % 2), plain, warp);
    Group::template add<Order::k_major>(out, plain, stage.scores);
    Group::template add<Order::k_minor>(state, decayed, stage.k);
    Group::commit();
    Group::wait(out, state);
    store_transposed(Inputs::result(2 + index % 2), Operand<chunk_size>(out), warp);
  }
  __syncthreads();
  store_results(chunks - 1);
}

template <int Size, bool Wgmma>
__global__ void __launch_bounds__(ForwardStage<Size>::threads, 1)
    scan_forward_kernel(const __grid_constant__ Pass pass) {
  for_each_document(
      pass, [&](const Document& document, int head) { scan_document<Size, Wgmma>(pass, document, head); });
}

}  // namespace

void scan_forward(const Context& context, const Pass& pass) {
  with_form(context, pass, [&](auto size, auto wgmma) {
    using Inputs = ForwardStage<size>;
    const Grid grid{scan_blocks(context, pass), Inputs::threads, 2 * Inputs::bytes + 4 * Inputs::Keys::bytes};
    launch(scan_forward_kernel<size, wgmma>, context, grid, pass, "Sheaf::Delta::scan_forward");
  });
}

}  // namespace sheaf::cuda::delta
