#include "cuda/delta/scan.cuh"

namespace sheaf::cuda::delta {
namespace {

template <int Size>
using ForwardWalker = Walker<Size, Direction::forward>;

/// A view of a tile whose rows have moved down, the last ones round to the top.
template <class Tile>
struct Rotated {
  Tile tile;
  unsigned rows;

  __device__ __forceinline__ std::uint32_t address(unsigned block_row, unsigned block_col, unsigned row,
                                                   unsigned col) const {
    const unsigned wrap = block_row == 0 && row < rows ? Tile::rows : 0;
    return tile.address(block_row + wrap - 8, block_col, row + 8 - rows, col);
  }
};

/// Gives Vᵀ for a warp's 16 channels, chunk after chunk of one document.
struct Convolution {
  static constexpr int reach = 2;  ///< a lane has a pair of neighbouring rows, and needs this many before

  Taps taps[2];
  std::uint32_t history[reach][2];  ///< the pairs that came round from the last chunk's end

  template <class Tile>
  __device__ __forceinline__ Columns advance(Tile raw, int warp) {
    Columns values;
#pragma unroll
    for (int row = 0; row < chunk_size; row += 16) {
      const Fragment own = load_fragment<Order::k_minor>(raw, warp * 16, row);
      Fragment earlier[reach];
#pragma unroll
      for (int back = 0; back < reach; ++back) {
        earlier[back] = load_fragment<Order::k_minor>(Rotated<Tile>{raw, 2U * back + 2}, warp * 16, row);
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          if (row > 0) break;
          const std::uint32_t wrapped = earlier[back].word[j];
          if (lane_index() % 4 <= back) earlier[back].word[j] = history[back][j];
          history[back][j] = wrapped;
        }
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 pair = unpack_bf16(own.word[j]);
        const float2 before = unpack_bf16(earlier[0].word[j]);
        const float oldest = unpack_bf16(earlier[1].word[j]).y;
        values.value[row / 2 + 2 * j] = taps[j % 2].activate(oldest, before.x, before.y, pair.x);
        values.value[row / 2 + 2 * j + 1] = taps[j % 2].activate(before.x, before.y, pair.x, pair.y);
      }
    }
    return values;
  }
};

template <int Size, bool Wgmma>
__device__ __forceinline__ void scan_chunk(ForwardWalker<Size>& walker, Convolution& convolution,
                                           Accumulator<Size>& state) {
  using Group = GroupProduct<Wgmma>;
  const Operand<Size> before(state);
  const Stage<Size> stage = walker.enter(before);

  Columns residual;
  Columns out;
  Group::template set<Order::k_major>(residual, before, stage.k());
  Group::template set<Order::k_major>(out, before, stage.q());
  Group::commit();
  const Columns values = convolution.advance(stage.values(), walker.warp());
  Group::wait(residual, out);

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
  store_transposed(stage.result(0), plain, walker.warp());
  Group::template add<Order::k_major>(out, plain, stage.scores());
  Group::commit();
  Group::template add<Order::k_minor>(state, decayed, stage.k());
  Group::commit();
  Group::template wait<1>(out);
  store_transposed(stage.result(1), Operand<chunk_size>(out), walker.warp());
  Group::wait(state);
}

template <int Size, bool Wgmma>
__global__ void __launch_bounds__(ForwardWalker<Size>::threads, 1)
    scan_forward_kernel(const __grid_constant__ ScanArguments<Size> arguments) {
  ForwardWalker<Size> walker(arguments);
  const Pass& pass = arguments.pass;
  const int channel = (2 * pass.key_heads() + walker.head()) * Size + walker.warp() * 16 + Columns::row(0);
  walker.for_each_document([&](int chunks) {
    Convolution convolution{{Taps::load(pass, channel), Taps::load(pass, channel + 8)}, {}};
    Accumulator<Size> state{};
    for (int step = 0; step < chunks; ++step) scan_chunk<Size, Wgmma>(walker, convolution, state);
  });
}

}  // namespace

void scan_forward(const Context& context, const Pass& pass) {
  with_form(context, pass, [&](auto size, auto wgmma) {
    const ScanArguments<size> arguments{pass,
                                        RowMap::of(pass.saved.keys),
                                        RowMap::of(pass.projected, 2 * pass.shape.key_width()),
                                        {RowMap::of(pass.saved.updates), RowMap::of(pass.saved.raw_out)},
                                        StateMap<size, 16>::of(pass.saved.states, pass.shape)};
    launch(scan_forward_kernel<size, wgmma>, context, ForwardWalker<size>::grid(context, pass), arguments,
           "Sheaf::Delta::scan_forward");
  });
}

}  // namespace sheaf::cuda::delta
