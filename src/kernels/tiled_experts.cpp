#include "kernels/math.hpp"
#include "kernels/team.hpp"
#include "kernels/tiled.hpp"

namespace sheaf {
namespace {

/// Slots in a task, and rows of a weight's gradient. A host packs an expert's weights anew for each task.
constexpr Index block_rows = exec_is_host ? 256 : 64;

struct Tiles {
  Matrix x;
  Tile gate_up;
  Tile active;
  float* row_sum;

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
  // The factors of the weights' gradients.
  Matrix x;
  Matrix d_gate_up;
  Matrix d_out;
  Matrix shared_active;  ///< times the router's weight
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
  Buffers buffers;

  SHEAF_INLINE Matrix gate_up_of(const Matrix& all, Index expert) const {
    return row_block(all, expert * 2 * shape.width, 2 * shape.width);
  }

  SHEAF_INLINE Matrix down_of(const Matrix& all, Index expert) const {
    return row_block(all, expert * shape.hidden, shape.hidden);
  }

  /// Finds run number `task` when each expert's rows are cut evenly into runs of at most `block_rows`.
  SHEAF_INLINE Run run_of(Index task) const {
    for (Index expert = 0; expert < shape.experts; ++expert) {
      const Index count = args.dispatch.count[expert];
      const Index runs = ceil_div(count, block_rows);
      if (task < runs) {
        const Index first = count * task / runs;
        return {expert, args.dispatch.first_slot[expert] + first, count * (task + 1) / runs - first};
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

    team.copy(x, args.x, args.dispatch.row_of_slot + run.first);
    team.multiply(gate_up, x, transposed(gate_up_of(args.gate_up, run.expert)));
    team.copy(run.of(buffers.gate_up), gate_up);
    team.each(run.count, active.cols,
              [&](Index r, Index c) { active(r, c) = silu(gate_up(r, c)) * gate_up(r, active.cols + c); });
    team.multiply(run.of(buffers.results), active, transposed(down_of(args.down, run.expert)));
  }
};

struct GradCall : Call {
  ExpertsGrads grads;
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

    team.copy(run.of(buffers.x), args.x, args.dispatch.row_of_slot + run.first);
    team.copy(run.of(buffers.d_out), grads.out, args.dispatch.row_of_slot + run.first);
    team.copy(gate_up, run.of(buffers.gate_up));
    team.multiply(active, run.of(buffers.d_out), down_of(args.down, run.expert));
    team.each_row(run.count, [&](Index r) {
      const float share = args.dispatch.share[run.first + r];
      const float d_share = team.sum(width, [&](Index c) {
        const float gate = gate_up(r, c);
        const float up = gate_up(r, width + c);
        const float open = sigmoid(gate);
        const float d_active = active(r, c);
        gate_up(r, c) = share * d_active * up * silu_slope(gate, open);
        gate_up(r, width + c) = share * d_active * gate * open;
        active(r, c) = share * gate * open * up;
        return d_active * gate * open * up;
      });
      team.once([&] { grads.share[run.first + r] = d_share; });
    });
    team.copy(run.of(buffers.shared_active), active);
    team.copy(run.of(buffers.d_gate_up), gate_up);
    team.multiply(run.of(buffers.results), run.of(buffers.d_gate_up), gate_up_of(args.gate_up, run.expert));
  }
};

/// A task is a block of rows of one expert's two weights. An idle expert's product has no terms, and is zero.
struct WeightGrads : GradCall {
  SHEAF_INLINE Index gate_up_blocks() const { return ceil_div(2 * shape.width, block_rows); }
  SHEAF_INLINE Index blocks() const { return gate_up_blocks() + ceil_div(shape.hidden, block_rows); }

  KOKKOS_FUNCTION void operator()(const TileTeam& team, Index task) const {
    const Index expert = task / blocks();
    const Index index = task % blocks();
    const Run run{expert, args.dispatch.first_slot[expert], args.dispatch.count[expert]};
    const auto multiply = [&](const Matrix& out, const Matrix& d_y, const Matrix& x, Index first) {
      const Index rows = Kokkos::min(out.rows - first, Index{block_rows});
      team.multiply(row_block(out, first, rows), transposed(col_block(run.of(d_y), first, rows)), run.of(x),
                    grads.accumulate);
    };
    if (index < gate_up_blocks()) {
      multiply(gate_up_of(grads.gate_up, expert), buffers.d_gate_up, buffers.x, index * block_rows);
    } else {
      multiply(down_of(grads.down, expert), buffers.d_out, buffers.shared_active,
               (index - gate_up_blocks()) * block_rows);
    }
  }
};

/// Sums each row's results in the order of its choices: weighted and added to `out` in the forward pass,
/// plain and alone in the backward pass.
template <class T>
struct Combine : Call {
  static constexpr Index rows_each = 32;

  MatrixOf<T> out;
  bool forward;

  KOKKOS_FUNCTION void operator()(const TileTeam& team, Index task) const {
    TileArena arena = team.tiles();
    float* const sum = Tiles(arena, shape).row_sum;
    const Dispatch& dispatch = args.dispatch;
    const Index cols = out.cols;
    for (Index r = task * rows_each; r < Kokkos::min((task + 1) * rows_each, out.rows); ++r) {
      T* const row = out.row(r);
      team.each(cols, [&](Index c) { sum[c] = forward ? static_cast<float>(row[c]) : 0.0F; });
      for (Index choice = 0; choice < shape.top_k; ++choice) {
        const Index slot = dispatch.slot_of[r * shape.top_k + choice];
        if (slot < 0) continue;
        const float weight = forward ? dispatch.share[slot] : 1.0F;
        const T* const result = static_cast<const T*>(buffers.results.data) + slot * buffers.results.stride;
        team.each(cols, [&](Index c) { sum[c] += weight * static_cast<float>(result[c]); });
      }
      team.each(cols, [&](Index c) { team_math::convert(row[c], sum[c]); });
    }
  }
};

class TiledExperts final : public Experts {
 public:
  TiledExperts(const Device& device, const TileMath& math, const ExpertsShape& shape)
      : shape_(shape), crew_(device, math) {
    crew_.reserve<Tiles>(shape);
    Arena saved;
    Arena scratch;
    crew_.take_tiles(scratch);
    bind({}, saved, scratch);
    saved_bytes_ = saved.used();
    scratch_bytes_ = scratch.used();
  }

  std::string name() const override { return crew_.name(); }
  Index saved_bytes() const override { return saved_bytes_; }
  Index scratch_bytes() const override { return scratch_bytes_; }
  Index slot_alignment() const override { return 1; }

  void forward(const ExpertsArgs& args) override {
    Arena saved(args.workspace.saved);
    Arena scratch(args.workspace.scratch);
    float* const tiles = crew_.take_tiles(scratch);
    const Call call = bind(args, saved, scratch);
    crew_.run("Sheaf::Experts::forward", most_runs(args), tiles, Forward{call});
    combine(call, tiles, args.out, true);
  }

  void backward(const ExpertsArgs& args, const ExpertsGrads& grads) override {
    Arena saved(args.workspace.saved);
    Arena scratch(args.workspace.scratch);
    float* const tiles = crew_.take_tiles(scratch);
    const GradCall call{bind(args, saved, scratch), grads};
    crew_.run("Sheaf::Experts::backward", most_runs(args), tiles, Backward{call});
    const WeightGrads weight_grads{call};
    crew_.run("Sheaf::Experts::weight_grads", shape_.experts * weight_grads.blocks(), tiles, weight_grads);
    combine(call, tiles, grads.x, false);
  }

 private:
  Index most_runs(const ExpertsArgs& args) const {
    return args.x.rows * shape_.top_k / block_rows + shape_.experts;
  }

  Call bind(const ExpertsArgs& args, Arena& saved, Arena& scratch) const {
    const Index slots = Dispatch::capacity(shape_.rows, shape_.top_k, shape_.experts, slot_alignment());
    const auto by_slot = [&](Arena& arena, Index cols) { return arena.matrix(shape_.type, slots, cols); };
    return {shape_,
            args,
            {.gate_up = by_slot(saved, 2 * shape_.width),
             .results = by_slot(scratch, shape_.hidden),
             .x = by_slot(scratch, shape_.hidden),
             .d_gate_up = by_slot(scratch, 2 * shape_.width),
             .d_out = by_slot(scratch, shape_.hidden),
             .shared_active = by_slot(scratch, shape_.width)}};
  }

  void combine(const Call& call, float* tiles, const Matrix& out, bool forward) const {
    with_scalar(shape_.type, [&]<class T>(T) {
      crew_.run("Sheaf::Experts::combine", ceil_div(out.rows, Combine<T>::rows_each), tiles,
                Combine<T>{call, out.as<T>(), forward});
    });
  }

  ExpertsShape shape_;
  Crew crew_;
  Index saved_bytes_ = 0;
  Index scratch_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Experts> make_tiled_experts(const Device& device, const TileMath& math,
                                            const ExpertsShape& shape) {
  return std::make_unique<TiledExperts>(device, math, shape);
}

}  // namespace sheaf
