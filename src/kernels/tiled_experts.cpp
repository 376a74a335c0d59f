#include "kernels/math.hpp"
#include "kernels/team.hpp"

// Dropless experts as grouped GEMMs: Gale et al., "MegaBlocks", arXiv:2211.15841.

namespace sheaf {
namespace {

/// Slots in a task, and rows of a weight's gradient. A host packs an expert's weights anew for each task.
constexpr Index block_rows = exec_is_host ? 256 : 128;

struct Tiles {
  Matrix x;
  Tile gate_up;
  Tile active;
  Tile thin;

  SHEAF_INLINE Tiles(TileArena& arena, const ExpertsShape& shape)
      : x(arena.matrix(shape.type, block_rows, shape.hidden)),
        gate_up(arena.tile(block_rows, 2 * shape.width)),
        active(arena.tile(block_rows, shape.width)),
        thin(arena.tile(block_rows, shape.rank)) {}
};

/// A matrix's input and its output's gradient, at its adapter's rank.
struct Reduced {
  Matrix x;
  Matrix d_y;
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
  Reduced of_gate_up;
  Reduced of_down;
  Matrix ones;  ///< one fp32 column: a bias is a weight for this input
};

/// An activation, and its derivatives by the gate and by the up projection.
struct Activation {
  float value;
  float by_gate;
  float by_up;
};

SHEAF_INLINE Activation activate(const ClampedSwiglu& kind, float gate, float up) {
  const float g = gate > kind.limit ? kind.limit : gate;  // a NaN stays one
  const float u = (up > kind.limit ? kind.limit : up < -kind.limit ? -kind.limit : up) + 1.0F;
  const float open = sigmoid(kind.alpha * g);
  return {g * open * u, gate <= kind.limit ? u * silu_slope(kind.alpha * g, open) : 0.0F,
          Kokkos::abs(up) <= kind.limit ? g * open : 0.0F};
}

/// Consecutive slots of one expert, all of which hold a row.
struct Run {
  Index expert;
  Index first;
  Index count;

  SHEAF_INLINE Matrix of(const Matrix& by_slot) const { return row_block(by_slot, first, count); }
};

/// An array with a value for each slot.
SHEAF_INLINE Matrix column(float* values, const Dispatch& dispatch) {
  return {values, DType::f32, dispatch.slots, 1, 1};
}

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

  SHEAF_INLINE Matrix part_of(const Matrix& all, const Run& run) const {
    return row_block(all, all.rows / shape.experts * run.expert, all.rows / shape.experts);
  }

  SHEAF_INLINE bool has_biases() const { return has_extras && shape.biases; }
  SHEAF_INLINE bool is_clamped() const { return has_extras && shape.clamped.limit > 0; }

  /// The columns that the down projection's bias covers.
  SHEAF_INLINE Matrix biased(const Matrix& outputs) const {
    return col_block(outputs, args.first_biased, args.biases.down.cols);
  }

  SHEAF_INLINE void write_ones(const TileTeam& team, const Run& run) const {
    const Tile ones = view_of<float>(run.of(buffers.ones));
    team.each(run.count, [&](Index r) { ones(r, 0) = 1.0F; });
  }

  /// `thin` = the adapters' scale × x · factor.
  SHEAF_INLINE void reduce(const TileTeam& team, const Run& run, const Matrix& x, const Matrix& factor,
                           const Matrix& thin) const {
    TileArena arena = team.tiles();
    const Tile sums = row_block(Tiles(arena, shape).thin, 0, run.count);
    team.multiply(sums, x, part_of(factor, run));
    team.each(run.count, shape.rank, [&](Index r, Index c) { sums(r, c) *= args.adapter_scale; });
    team.copy(thin, sums);
  }

  /// y = x · weight + thin · secondᵀ, with `thin` from `first`. The adapter goes first, since a small change
  /// to a rounded sum would round away.
  SHEAF_INLINE void multiply(const TileTeam& team, const Run& run, const Operand& y, const Operand& x,
                             const Operand& weight, const Matrix& first, const Matrix& second,
                             const Matrix& thin) const {
    if (first) {
      reduce(team, run, x.matrix, first, run.of(thin));
      team.multiply(y, run.of(thin), transposed(part_of(second, run)));
    }
    team.multiply(y, x, weight, static_cast<bool>(first));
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
    const ExpertAdapters& adapters = args.adapters;

    team.copy(x, args.x, rows_in(run));
    multiply(team, run, gate_up, x, transposed(part_of(args.gate_up, run)), adapters.gate_up.a,
             adapters.gate_up.b, buffers.of_gate_up.x);
    if (has_biases()) {
      write_ones(team, run);
      team.multiply_add(gate_up, run.of(buffers.ones), part_of(args.biases.gate_up, run));
    }
    team.copy(saved_of(run), gate_up);
    if (!args.out) return;
    if (is_clamped()) {
      const ClampedSwiglu kind = shape.clamped;
      team.each(run.count, cols_of(active), [&](Index r, Index c) {
        active(r, c) = activate(kind, gate_up(r, c), gate_up(r, cols_of(active) + c)).value;
      });
    } else {
      team.each(run.count, cols_of(active), [&](Index r, Index c) {
        active(r, c) = silu(gate_up(r, c)) * gate_up(r, cols_of(active) + c);
      });
    }
    multiply(team, run, run.of(buffers.results), active, transposed(part_of(args.down, run)), adapters.down.a,
             adapters.down.b, buffers.of_down.x);
    if (has_biases())
      team.multiply_add(biased(run.of(buffers.results)), run.of(buffers.ones),
                        part_of(args.biases.down, run));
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
    const ExpertAdapters& adapters = args.adapters;

    if (grads.gate_up || adapters.gate_up.a) team.copy(run.of(buffers.x), args.x, rows_in(run));
    team.copy(run.of(buffers.d_out), grads.out, rows_in(run));
    team.copy(gate_up, saved_of(run));
    multiply(team, run, active, run.of(buffers.d_out), part_of(args.down, run), adapters.down.b,
             adapters.down.a, buffers.of_down.d_y);
    team.each_row(run.count, [&](Index r) {
      const float prob = dispatch.prob(run.first + r);
      const ClampedSwiglu kind = shape.clamped;
      const auto clamped = [&](Index c) {
        const Activation at = activate(kind, gate_up(r, c), gate_up(r, width + c));
        const float d_active = active(r, c);
        gate_up(r, c) = prob * d_active * at.by_gate;
        gate_up(r, width + c) = prob * d_active * at.by_up;
        active(r, c) = prob * at.value;
        return d_active * at.value;
      };
      const auto plain = [&](Index c) {
        const float gate = gate_up(r, c);
        const float up = gate_up(r, width + c);
        const float open = sigmoid(gate);
        const float d_active = active(r, c);
        gate_up(r, c) = prob * d_active * up * silu_slope(gate, open);
        gate_up(r, width + c) = prob * d_active * gate * open;
        active(r, c) = prob * gate * open * up;
        return d_active * gate * open * up;
      };
      const float d_prob = is_clamped() ? team.sum(width, clamped) : team.sum(width, plain);
      team.once([&] { d_probs(run.first + r) = d_prob; });
    });
    if (has_biases()) {
      write_ones(team, run);
      team.multiply_add(run.of(column(grads.prob, args.dispatch)), biased(run.of(buffers.d_out)),
                        transposed(part_of(args.biases.down, run)));
    }
    if (grads.down || adapters.down.a) team.copy(run.of(buffers.weighted_active), active);
    if (adapters.down.a) reduce(team, run, as_matrix(active), adapters.down.a, run.of(buffers.of_down.x));
    team.copy(run.of(buffers.d_gate_up), gate_up);
    multiply(team, run, run.of(buffers.results), run.of(buffers.d_gate_up), part_of(args.gate_up, run),
             adapters.gate_up.b, adapters.gate_up.a, buffers.of_gate_up.d_y);
  }
};

/// grad = leftᵀ · right, over each expert's slots. An idle expert's GEMM has no terms, and is zero.
struct WeightGrad : GradCall {
  Matrix grad;
  Matrix left;
  Matrix right;
  Index blocks;  ///< of rows in one expert's gradient; each is a task

  KOKKOS_FUNCTION void operator()(const TileTeam& team, Index task) const {
    const Run run{task / blocks, dispatch.first_slot(task / blocks), dispatch.count(task / blocks)};
    const Index first = task % blocks * block_rows;
    const Index rows = Kokkos::min(left.cols - first, Index{block_rows});
    team.multiply(row_block(part_of(grad, run), first, rows),
                  transposed(col_block(run.of(left), first, rows)), run.of(right), grads.accumulate);
  }
};

/// Sums each row's results in the order of its choices: weighted and added to `out` in the forward pass,
/// plain and alone in the backward pass.
template <class T, class V>
void combine_as(const Device& device, const Call& call, const Matrix& sums, bool forward) {
  const DispatchView dispatch = call.dispatch;
  const auto results = view_of<const T>(call.buffers.results);
  const auto out = view_of<T>(sums);
  const bool add = forward && call.args.add;
  for_values<V>(
      device, "Sheaf::Experts::combine", sums.rows, sums.cols, KOKKOS_LAMBDA(Index row, Index col) {
        V sum = add ? load<V>(out, row, col) : V{};
        SHEAF_UNROLL(4)
        for (Index choice = 0; choice < cols_of(dispatch.slot_of); ++choice) {
          const Index slot = dispatch.slot_of(row, choice);
          if (slot >= 0) sum += (forward ? dispatch.prob(slot) : 1.0F) * load<V>(results, slot, col);
        }
        store(out, row, col, sum);
      });
}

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
    if (args.out) combine(call, args.out, true);
  }

  void backward(const ExpertsArgs& args, const ExpertsGrads& grads) override {
    Arena saved(args.workspace.saved);
    Arena scratch(args.workspace.scratch);
    const Tile tiles = pool_.take_tiles(scratch);
    const GradCall call{bind(args, saved, scratch), grads, view_of(grads.prob, args.dispatch.slots)};
    if (grads.parts != ExpertsGrads::Parts::weights) {
      pool_.run("Sheaf::Experts::backward", most_runs(args), tiles, Backward{call});
      combine(call, grads.x, false);
    }
    if (grads.parts == ExpertsGrads::Parts::rows) return;
    const Buffers& b = call.buffers;
    const auto& [gate_up, down] = grads.adapters;
    for (const auto& [grad, left, right] :
         {std::tuple{grads.gate_up, b.d_gate_up, b.x},
          {grads.down, b.d_out, b.weighted_active},
          {gate_up.a, b.x, b.of_gate_up.d_y},
          {gate_up.b, b.d_gate_up, b.of_gate_up.x},
          {down.a, b.weighted_active, b.of_down.d_y},
          {down.b, b.d_out, b.of_down.x},
          {grads.biases.gate_up, b.ones, b.d_gate_up},
          {grads.biases.down, column(args.dispatch.prob, args.dispatch), call.biased(b.d_out)}}) {
      const Index blocks = grad ? ceil_div(left.cols, block_rows) : 0;
      pool_.run("Sheaf::Experts::weight_grad", shape_.experts * blocks, tiles,
                WeightGrad{call, grad, left, right, blocks});
    }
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
             .weighted_active = by_slot(scratch, shape_.width),
             .of_gate_up = {by_slot(saved, shape_.rank), by_slot(scratch, shape_.rank)},
             .of_down = {by_slot(scratch, shape_.rank), by_slot(scratch, shape_.rank)},
             .ones = scratch.matrix(DType::f32, slots, shape_.biases ? 1 : 0)},
            view_of(args.pool.first)};
  }

  void combine(const Call& call, const Matrix& out, bool forward) const {
    with_values(shape_.type, holds_packets({out}),
                [&]<class T, class V>(T, V) { combine_as<T, V>(pool_.device(), call, out, forward); });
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
