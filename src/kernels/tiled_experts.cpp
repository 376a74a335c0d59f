#include "kernels/math.hpp"
#include "kernels/team.hpp"

// Dropless experts as grouped GEMMs: Gale et al., "MegaBlocks", arXiv:2211.15841.

namespace sheaf {
namespace {

/// Slots in a task, and rows of a weight's gradient. A host packs an expert's weights anew for each task.
constexpr Index block_rows = exec_is_host ? 256 : 64;

struct Tiles {
  Matrix x;
  Tile gate_up;
  Tile active;
  View1<float> row_sum;

  SHEAF_INLINE Tiles(TileArena& arena, const ExpertsShape& shape)
      : x(arena.matrix(shape.type, block_rows, shape.hidden)),
        gate_up(arena.tile(block_rows, 2 * shape.width)),
        active(arena.tile(block_rows, shape.width)),
        row_sum(arena.vector(shape.hidden)) {}
};

/// Each has a row for every slot.
struct Buffers {
  Matrix gate_up;  ///< saved
  Matrix results;  ///< an expert's outputs, or its inputs' gradients
  // The operands of the weights' gradients.
  Matrix x;
  Matrix d_gate_up;
  Matrix d_out;
  Matrix weighted_active;  ///< times the routing weight
};

/// Consecutive slots of one expert, all of which hold a row.
struct Run {
  Index expert;
  Index first;
  Index count;

  SHEAF_INLINE Matrix of(const Matrix& by_slot) const { return row_block(by_slot, first, count); }
};

struct Call {
  ExpertsShape shape;
  ExpertsArgs args;
  DispatchView dispatch;
  Buffers buffers;
  UnmanagedView<const std::int32_t> first_pooled;

  SHEAF_INLINE Matrix saved_of(const Run& run) const {
    return row_block(buffers.gate_up, run.first + (first_pooled.data() ? first_pooled() : 0), run.count);
  }

  SHEAF_INLINE View1<const std::int32_t> rows_in(const Run& run) const {
    return Kokkos::subview(dispatch.row_of_slot, Kokkos::pair(run.first, run.first + run.count));
  }

  SHEAF_INLINE Matrix gate_up_of(const Matrix& all, Index expert) const {
    return row_block(all, expert * 2 * shape.width, 2 * shape.width);
  }

  SHEAF_INLINE Matrix down_of(const Matrix& all, Index expert) const {
    return row_block(all, expert * shape.hidden, shape.hidden);
  }

  /// Finds run number `task` when each expert's rows are cut evenly into runs of at most `block_rows`.
  SHEAF_INLINE Run run_of(Index task) const {
    for (Index expert = 0; expert < shape.experts; ++expert) {
      const Index count = dispatch.count(expert);
      const Index runs = ceil_div(count, block_rows);
      if (task < runs) {
        const Index first = count * task / runs;
        return {expert, dispatch.first_slot(expert) + first, count * (task + 1) / runs - first};
      }
      task -= runs;
    }
    return {0, 0, 0};
  }
};

struct Forward : Call {
  KOKKOS_FUNCTION void operator()(const TileTeam& team, Index task) const {
    const Run run = run_of(task);
    if (run.count == 0) return;
    TileArena arena = team.tiles();
    const Tiles tiles(arena, shape);
    const Matrix x = row_block(tiles.x, 0, run.count);
    const Tile gate_up = row_block(tiles.gate_up, 0, run.count);
    const Tile active = row_block(tiles.active, 0, run.count);

    team.copy(x, args.x, rows_in(run));
    team.multiply(gate_up, x, transposed(gate_up_of(args.gate_up, run.expert)));
    team.copy(saved_of(run), gate_up);
    team.each(run.count, cols_of(active), [&](Index r, Index c) {
      active(r, c) = silu(gate_up(r, c)) * gate_up(r, cols_of(active) + c);
    });
    team.multiply(run.of(buffers.results), active, transposed(down_of(args.down, run.expert)));
  }
};

struct GradCall : Call {
  ExpertsGrads grads;
  View1<float> d_probs;
};

struct Backward : GradCall {
  KOKKOS_FUNCTION void operator()(const TileTeam& team, Index task) const {
    const Run run = run_of(task);
    if (run.count == 0) return;
    TileArena arena = team.tiles();
    const Tiles tiles(arena, shape);
    const Tile gate_up = row_block(tiles.gate_up, 0, run.count);
    const Tile active = row_block(tiles.active, 0, run.count);
    const Index width = shape.width;

    if (grads.gate_up) team.copy(run.of(buffers.x), args.x, rows_in(run));
    team.copy(run.of(buffers.d_out), grads.out, rows_in(run));
    team.copy(gate_up, saved_of(run));
    team.multiply(active, run.of(buffers.d_out), down_of(args.down, run.expert));
    team.each_row(run.count, [&](Index r) {
      const float prob = dispatch.prob(run.first + r);
      const float d_prob = team.sum(width, [&](Index c) {
        const float gate = gate_up(r, c);
        const float up = gate_up(r, width + c);
        const float open = sigmoid(gate);
        const float d_active = active(r, c);
        gate_up(r, c) = prob * d_active * up * silu_slope(gate, open);
        gate_up(r, width + c) = prob * d_active * gate * open;
        active(r, c) = prob * gate * open * up;
        return d_active * gate * open * up;
      });
      team.once([&] { d_probs(run.first + r) = d_prob; });
    });
    if (grads.down) team.copy(run.of(buffers.weighted_active), active);
    team.copy(run.of(buffers.d_gate_up), gate_up);
    team.multiply(run.of(buffers.results), run.of(buffers.d_gate_up), gate_up_of(args.gate_up, run.expert));
  }
};

/// A task is a block of rows of one expert's two weights. An idle expert's GEMM has no terms, and is zero.
struct WeightGrads : GradCall {
  SHEAF_INLINE Index gate_up_blocks() const {
    return grads.gate_up ? ceil_div(2 * shape.width, block_rows) : 0;
  }
  SHEAF_INLINE Index blocks() const {
    return gate_up_blocks() + (grads.down ? ceil_div(shape.hidden, block_rows) : 0);
  }

  KOKKOS_FUNCTION void operator()(const TileTeam& team, Index task) const {
    const Index expert = task / blocks();
    const Index index = task % blocks();
    const Run run{expert, dispatch.first_slot(expert), dispatch.count(expert)};
    const auto multiply = [&](const Matrix& out, const Matrix& d_y, const Matrix& x, Index first) {
      const Index rows = Kokkos::min(out.rows - first, Index{block_rows});
      team.multiply(row_block(out, first, rows), transposed(col_block(run.of(d_y), first, rows)), run.of(x),
                    grads.accumulate);
    };
    if (index < gate_up_blocks()) {
      multiply(gate_up_of(grads.gate_up, expert), buffers.d_gate_up, buffers.x, index * block_rows);
    } else {
      multiply(down_of(grads.down, expert), buffers.d_out, buffers.weighted_active,
               (index - gate_up_blocks()) * block_rows);
    }
  }
};

/// Sums each row's results in the order of its choices: weighted and added to `out` in the forward pass,
/// plain and alone in the backward pass.
template <class T>
struct Combine : Call {
  static constexpr Index rows_each = 32;

  View2<const T> results;
  View2<T> out;
  bool forward;

  KOKKOS_FUNCTION void operator()(const TileTeam& team, Index task) const {
    TileArena arena = team.tiles();
    const View1<float> sum = Tiles(arena, shape).row_sum;
    const Index cols = cols_of(out);
    for (Index r = task * rows_each; r < Kokkos::min((task + 1) * rows_each, rows_of(out)); ++r) {
      team.each(cols, [&](Index c) { sum(c) = forward && args.add ? static_cast<float>(out(r, c)) : 0.0F; });
      for (Index choice = 0; choice < shape.top_k; ++choice) {
        const Index slot = dispatch.slot_of(r, choice);
        if (slot < 0) continue;
        const float weight = forward ? dispatch.prob(slot) : 1.0F;
        team.each(cols, [&](Index c) { sum(c) += weight * static_cast<float>(results(slot, c)); });
      }
      team.each(cols, [&](Index c) { team_math::convert(out(r, c), sum(c)); });
    }
  }
};

class TiledExperts final : public Experts {
 public:
  TiledExperts(const Device& device, const TileMath& math, const ExpertsShape& shape)
      : shape_(shape), pool_(device, math) {
    pool_.reserve<Tiles>(shape);
    Arena saved;
    Arena scratch;
    pool_.take_tiles(scratch);
    bind({}, saved, scratch);
    saved_bytes_ = saved.used();
    scratch_bytes_ = scratch.used();
  }

  std::string name() const override { return pool_.name(); }
  Index saved_bytes() const override { return saved_bytes_; }
  Index scratch_bytes() const override { return scratch_bytes_; }
  Index slot_alignment() const override { return 1; }
  Index pooled_bytes() const override {
    return shape_.choices > 0 ? 2 * shape_.width * size_of(shape_.type) : 0;
  }

  void forward(const ExpertsArgs& args) override {
    Arena saved(args.workspace.saved);
    Arena scratch(args.workspace.scratch);
    const Tile tiles = pool_.take_tiles(scratch);
    const Call call = bind(args, saved, scratch);
    pool_.run("Sheaf::Experts::forward", most_runs(args), tiles, Forward{call});
    combine(call, tiles, args.out, true);
  }

  void backward(const ExpertsArgs& args, const ExpertsGrads& grads) override {
    Arena saved(args.workspace.saved);
    Arena scratch(args.workspace.scratch);
    const Tile tiles = pool_.take_tiles(scratch);
    const GradCall call{bind(args, saved, scratch), grads, view_of(grads.prob, args.dispatch.slots)};
    if (grads.parts != ExpertsGrads::Parts::weights) {
      pool_.run("Sheaf::Experts::backward", most_runs(args), tiles, Backward{call});
      combine(call, tiles, grads.x, false);
    }
    if (grads.parts == ExpertsGrads::Parts::rows) return;
    const WeightGrads weight_grads{call};
    pool_.run("Sheaf::Experts::weight_grads", shape_.experts * weight_grads.blocks(), tiles, weight_grads);
  }

 private:
  Index most_runs(const ExpertsArgs& args) const {
    return std::min(args.x.rows * shape_.top_k, shape_.most_choices()) / block_rows + shape_.experts;
  }

  Call bind(const ExpertsArgs& args, Arena& saved, Arena& scratch) const {
    const Index slots = shape_.slots(slot_alignment());
    const Matrix pooled{args.pool.data, shape_.type, args.pool.slots, 2 * shape_.width, 2 * shape_.width};
    const auto by_slot = [&](Arena& arena, Index cols) { return arena.matrix(shape_.type, slots, cols); };
    return {shape_,
            args,
            {args.dispatch, args.x.rows},
            {.gate_up = pooled_bytes() > 0 ? pooled : by_slot(saved, 2 * shape_.width),
             .results = by_slot(scratch, shape_.hidden),
             .x = by_slot(scratch, shape_.hidden),
             .d_gate_up = by_slot(scratch, 2 * shape_.width),
             .d_out = by_slot(scratch, shape_.hidden),
             .weighted_active = by_slot(scratch, shape_.width)},
            view_of(args.pool.first)};
  }

  void combine(const Call& call, const Tile& tiles, const Matrix& out, bool forward) const {
    with_scalar(shape_.type, [&]<class T>(T) {
      pool_.run("Sheaf::Experts::combine", ceil_div(out.rows, Combine<T>::rows_each), tiles,
                Combine<T>{call, view_of<const T>(call.buffers.results), view_of<T>(out), forward});
    });
  }

  ExpertsShape shape_;
  TeamPool pool_;
  Index saved_bytes_ = 0;
  Index scratch_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Experts> make_tiled_experts(const Device& device, const TileMath& math,
                                            const ExpertsShape& shape) {
  return std::make_unique<TiledExperts>(device, math, shape);
}

}  // namespace sheaf
