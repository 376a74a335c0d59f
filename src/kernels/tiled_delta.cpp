#include "kernels/delta_backward.hpp"
#include "kernels/delta_forward.hpp"
#include "kernels/tiled.hpp"
#include "kernels/unused_rows.hpp"

namespace sheaf {
namespace {

/// A task is one key head of one piece.
template <class Pass, class Call>
struct RunPiece {
  Call call;

  KOKKOS_FUNCTION void operator()(const TileTeam& team, Index task) const {
    const Index piece = task / call.shape.key_heads;
    if (call.args.table.pieces[piece].length == 0) return;
    TileArena arena = team.tiles();
    Pass(arena, call.shape).run(team, call, piece, task % call.shape.key_heads);
  }
};

/// Adds up the pieces' shares of the parameters' gradients, in order. A task is a range of one parameter.
struct AddShares {
  static constexpr Index range = 256;

  PieceTable table;
  Tile shares;  ///< the parameter's columns: one copy of it, or several side by side
  float* out;
  Index size;
  bool accumulate;

  KOKKOS_FUNCTION void operator()(const TileTeam& team, Index task) const {
    const Index first = task * range;
    const Index count = Kokkos::min(size - first, Index{range});
    if (!accumulate) team.each(count, [&](Index i) { out[first + i] = 0.0F; });
    for (Index piece = 0; piece < table.slots; ++piece) {
      if (table.pieces[piece].length == 0) continue;
      team.sweep(shares.cols / size, count,
                 [&](Index copy, Index i) { out[first + i] += shares(piece, copy * size + first + i); });
    }
  }
};

class TiledDeltaMixer final : public DeltaMixer {
 public:
  TiledDeltaMixer(const Device& device, const TileMath& math, const DeltaShape& shape)
      : shape_(shape), layout_(shape), crew_(device, math) {
    crew_.reserve<delta::ForwardPass>(shape);
    crew_.reserve<delta::BackwardPass>(shape);
  }

  std::string name() const override { return crew_.name(); }

  Index saved_bytes() const override {
    Arena saved;
    bind({}, saved);
    return saved.used();
  }

  Index scratch_bytes() const override {
    Arena scratch;
    crew_.take_tiles(scratch);
    take_shares(scratch);
    return scratch.used();
  }

  void forward(const DeltaArgs& args) override {
    Arena saved(args.workspace.saved);
    Arena scratch(args.workspace.scratch);
    crew_.run("Sheaf::Delta::forward", args.table.slots * shape_.key_heads, crew_.take_tiles(scratch),
              RunPiece<delta::ForwardPass, delta::Call>{bind(args, saved)});
    clear_unused_rows(crew_.device(), args.table, args.out);
  }

  void backward(const DeltaArgs& args, const DeltaGrads& grads) override {
    Arena saved(args.workspace.saved);
    Arena scratch(args.workspace.scratch);
    float* const tiles = crew_.take_tiles(scratch);
    const Tile shares = take_shares(scratch);
    crew_.run("Sheaf::Delta::backward", args.table.slots * shape_.key_heads, tiles,
              RunPiece<delta::BackwardPass, delta::GradCall>{{bind(args, saved), grads, shares}});
    clear_unused_rows(crew_.device(), args.table, grads.projected);

    const auto add_shares = [&](float* out, Index size, Index first_col, Index end_col) {
      crew_.run("Sheaf::Delta::add_shares", ceil_div(size, AddShares::range), tiles,
                AddShares{args.table, col_block(shares, first_col, end_col - first_col), out, size,
                          grads.accumulate});
    };
    add_shares(grads.parameters.conv, layout_.a_log, 0, layout_.a_log);
    add_shares(grads.parameters.a_log, shape_.value_heads, layout_.a_log, layout_.dt_bias);
    add_shares(grads.parameters.dt_bias, shape_.value_heads, layout_.dt_bias, layout_.norm);
    add_shares(grads.parameters.norm, shape_.value_size, layout_.norm, layout_.width);
  }

 private:
  delta::Call bind(const DeltaArgs& args, Arena& saved) const {
    const auto per_head = [&](Index rows) {
      return saved.matrix(DType::f32, shape_.value_heads * rows, shape_.value_size).as<float>();
    };
    const Index state_rows = ceil_div(shape_.rows, chunk_rows) * shape_.key_size;
    return {shape_, args, {per_head(state_rows), per_head(shape_.rows), per_head(shape_.rows)}};
  }

  Tile take_shares(Arena& scratch) const {
    return scratch.matrix(DType::f32, shape_.slots, layout_.width).as<float>();
  }

  DeltaShape shape_;
  delta::ShareLayout layout_;
  Crew crew_;
};

}  // namespace

std::unique_ptr<DeltaMixer> make_tiled_delta_mixer(const Device& device, const TileMath& math,
                                                   const DeltaShape& shape) {
  return std::make_unique<TiledDeltaMixer>(device, math, shape);
}

}  // namespace sheaf
