#include "kernels/delta_backward.hpp"
#include "kernels/delta_forward.hpp"
#include "kernels/unused_rows.hpp"

namespace sheaf {
namespace {

/// A task is one key head of one piece.
template <class Pass, class Call>
struct RunPiece {
  Call call;

  KOKKOS_FUNCTION void operator()(const TileTeam& team, Index task) const {
    const Index piece = task / call.shape.key_heads;
    if (call.table.pieces(piece).length == 0) return;
    TileArena arena = team.tiles();
    Pass(arena, call.shape).run(team, call, piece, task % call.shape.key_heads);
  }
};

/// Adds up the pieces' partial sums of the parameters' gradients, in order. A task is a range of one
/// parameter.
struct AddPartials {
  static constexpr Index range = 256;

  TableView table;
  Tile partials;  ///< the parameter's columns: one copy of it, or several side by side
  View1<float> out;
  bool accumulate;

  KOKKOS_FUNCTION void operator()(const TileTeam& team, Index task) const {
    const Index size = rows_of(out);
    const Index first = task * range;
    const Index count = Kokkos::min(size - first, Index{range});
    if (!accumulate) team.each(count, [&](Index i) { out(first + i) = 0.0F; });
    for (Index piece = 0; piece < table.slots(); ++piece) {
      if (table.pieces(piece).length == 0) continue;
      team.sweep(cols_of(partials) / size, count,
                 [&](Index copy, Index i) { out(first + i) += partials(piece, copy * size + first + i); });
    }
  }
};

class TiledDeltaMixer final : public DeltaMixer {
 public:
  TiledDeltaMixer(const Device& device, const TileMath& math, const DeltaShape& shape)
      : shape_(shape), layout_(shape), pool_(device, math) {
    pool_.reserve<delta::ForwardPass>(shape);
    pool_.reserve<delta::BackwardPass>(shape);
  }

  std::string name() const override { return pool_.name(); }

  Index saved_bytes() const override {
    Arena saved;
    bind({}, saved);
    return saved.used();
  }

  Index scratch_bytes() const override {
    Arena scratch;
    pool_.take_tiles(scratch);
    take_partials(scratch);
    return scratch.used();
  }

  void forward(const DeltaArgs& args) override {
    Arena saved(args.workspace.saved);
    Arena scratch(args.workspace.scratch);
    pool_.run("Sheaf::Delta::forward", args.table.slots * shape_.key_heads, pool_.take_tiles(scratch),
              RunPiece<delta::ForwardPass, delta::Call>{bind(args, saved)});
    clear_unused_rows(pool_.device(), args.table, args.out);
  }

  void backward(const DeltaArgs& args, const DeltaGrads& grads) override {
    Arena saved(args.workspace.saved);
    Arena scratch(args.workspace.scratch);
    const Tile tiles = pool_.take_tiles(scratch);
    const Tile partials = take_partials(scratch);
    pool_.run("Sheaf::Delta::backward", args.table.slots * shape_.key_heads, tiles,
              RunPiece<delta::BackwardPass, delta::GradCall>{{bind(args, saved), grads, partials}});
    clear_unused_rows(pool_.device(), args.table, grads.projected);

    const auto add_partials = [&](float* out, Index size, Index first_col, Index end_col) {
      if (out == nullptr) return;
      pool_.run("Sheaf::Delta::add_partials", ceil_div(size, AddPartials::range), tiles,
                AddPartials{TableView(args.table), col_block(partials, first_col, end_col - first_col),
                            view_of(out, size), grads.accumulate});
    };
    add_partials(grads.parameters.conv, layout_.a_log, 0, layout_.a_log);
    add_partials(grads.parameters.a_log, shape_.value_heads, layout_.a_log, layout_.dt_bias);
    add_partials(grads.parameters.dt_bias, shape_.value_heads, layout_.dt_bias, layout_.norm);
    add_partials(grads.parameters.norm, shape_.value_size, layout_.norm, layout_.width);
  }

 private:
  delta::Call bind(const DeltaArgs& args, Arena& saved) const {
    const auto per_head = [&](Index rows) {
      return view_of<float>(saved.matrix(DType::f32, shape_.value_heads * rows, shape_.value_size));
    };
    const Index state_rows = ceil_div(shape_.rows, chunk_rows) * shape_.key_size;
    const DeltaParameters& p = args.parameters;
    return {shape_,
            TableView(args.table),
            args.projected,
            view_of(p.conv, shape_.conv_channels(), shape_.conv_width),
            view_of(p.a_log, shape_.value_heads),
            view_of(p.dt_bias, shape_.value_heads),
            view_of(p.norm, shape_.value_size),
            args.out,
            {per_head(state_rows), per_head(shape_.rows), per_head(shape_.rows)}};
  }

  Tile take_partials(Arena& scratch) const {
    return view_of<float>(scratch.matrix(DType::f32, shape_.slots, layout_.width));
  }

  DeltaShape shape_;
  delta::PartialsLayout layout_;
  TeamPool pool_;
};

}  // namespace

std::unique_ptr<DeltaMixer> make_tiled_delta_mixer(const Device& device, const TileMath& math,
                                                   const DeltaShape& shape) {
  // Heads that do not fill a block of the matrix cores gain little there, so their state is not rounded.
  TileMath chosen = math;
  chosen.rounds = math.rounds && std::min(shape.key_size, shape.value_size) >= 16;
  return std::make_unique<TiledDeltaMixer>(device, chosen, shape);
}

}  // namespace sheaf
