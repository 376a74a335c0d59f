#pragma once

#include "kernels/math.hpp"
#include "kernels/team.hpp"

// The passes that the tiled experts are made of. Each works on matrices with a row for every slot.

namespace sheaf::experts {

/// Slots in a task, and rows of a weight's gradient. A host packs an expert's weights anew for each task.
inline constexpr Index task_rows = exec_is_host ? 256 : TileTeam::block_rows;

/// A product's columns are cut only for a GPU, which needs more tasks.
SHEAF_INLINE Index task_cols(Index cols) { return exec_is_host ? cols : TileTeam::block_cols; }

/// Consecutive slots of one expert, all of which hold a row.
struct Run {
  std::int32_t expert;
  std::int32_t first;
  std::int32_t count;
};

/// A matrix with a row for each slot, perhaps within a `SlotPool`.
struct BySlot {
  Matrix matrix;
  UnmanagedView<const std::int32_t> first_pooled;

  // Implicit, since most are not pooled.
  BySlot(const Matrix& rows, const std::int32_t* first = nullptr)
      : matrix(rows), first_pooled(view_of(first)) {}

  SHEAF_INLINE Matrix of(const Run& run) const {
    return row_block(matrix, run.first + (first_pooled.data() ? first_pooled() : 0), run.count);
  }
};

/// A matrix that is each expert's, one below the other.
struct ByExpert {
  Matrix matrix;
  Index rows_each;

  SHEAF_INLINE Matrix of(const Run& run) const {
    return row_block(matrix, rows_each * run.expert, rows_each);
  }
};

/// Cuts each expert's rows into runs of `task_rows`. The runs after the last have no rows.
inline void list_runs(const Device& device, const DispatchView& dispatch, const View1<Run>& runs) {
  for_each(
      device, "Sheaf::Experts::list_runs", rows_of(runs), KOKKOS_LAMBDA(Index index) {
        Run run{};
        auto first = static_cast<int>(index * task_rows);
        SHEAF_UNROLL(8)
        for (int expert = 0; expert < rows_of(dispatch.count); ++expert) {
          const int count = dispatch.count(expert);
          if (first >= 0 && first < count) run = {expert, first, Kokkos::min(count - first, int{task_rows})};
          first -= static_cast<int>(round_up(count, task_rows));
        }
        run.first += dispatch.first_slot(run.expert);
        runs(index) = run;
      });
}

/// Calls `pass(team, run, block of columns)`.
template <class Pass>
struct OverRuns {
  Pass pass;
  View1<Run> runs;
  int blocks;

  KOKKOS_FUNCTION void operator()(const TileTeam& team, int task) const {
    const Run run = runs(task / blocks);
    if (run.count > 0) pass(team, run, task % blocks);
  }
};

struct Gather {
  BySlot out;
  Matrix rows;
  View1<const std::int32_t> row_of_slot;

  SHEAF_INLINE void operator()(const TileTeam& team, const Run& run, int /*block*/) const {
    team.copy(out.of(run), rows,
              Kokkos::subview(row_of_slot, Kokkos::pair(run.first, run.first + run.count)));
  }
};

/// out = x · weight, or x · weightᵀ; or out += that.
template <bool transpose>
struct Multiply {
  BySlot out;
  BySlot x;
  ByExpert weight;
  bool add;

  SHEAF_INLINE void operator()(const TileTeam& team, const Run& run, int block) const {
    const Index first = block * task_cols(out.matrix.cols);
    const Index cols = Kokkos::min(out.matrix.cols - first, task_cols(out.matrix.cols));
    const Operand part = transpose ? transposed(row_block(weight.of(run), first, cols))
                                   : col_block(weight.of(run), first, cols);
    team.multiply(col_block(out.of(run), first, cols), x.of(run), part, add);
  }
};

/// out = scale × x + the expert's row of `bias`, if there is one.
struct Affine {
  BySlot out;
  BySlot x;
  float scale;
  Tile bias;

  SHEAF_INLINE void operator()(const TileTeam& team, const Run& run, int /*block*/) const {
    with_view(out.of(run), [&](const auto to) {
      with_view(x.of(run), [&](const auto from) {
        team.update(run.count, cols_of(to), [&](Offset r, Offset c, auto put) {
          put(to(r, c), scale * widened(from(r, c)) + (bias.data() ? bias(run.expert, c) : 0.0F));
        });
      });
    });
  }
};

/// An activation, and its derivatives by the gate and by the up projection.
struct Activation {
  float value;
  float by_gate;
  float by_up;
};

/// The plain SwiGLU is the clamped one without limits and without the shift.
class Swiglu {
 public:
  explicit Swiglu(const ClampedSwiglu& kind)
      : alpha_(kind.limit > 0 ? kind.alpha : 1.0F),
        limit_(kind.limit > 0 ? kind.limit : INFINITY),
        shift_(kind.limit > 0 ? 1.0F : 0.0F) {}

  SHEAF_INLINE Activation operator()(float gate, float up) const {
    const float g = gate > limit_ ? limit_ : gate;  // a NaN stays one
    const float u = (up > limit_ ? limit_ : up < -limit_ ? -limit_ : up) + shift_;
    const float open = sigmoid(alpha_ * g);
    const float by_gate = u * silu_slope(alpha_ * g, open);
    const float by_up = g * open;
    return {by_up * u, gate > limit_ ? 0.0F : by_gate, Kokkos::abs(up) > limit_ ? 0.0F : by_up};
  }

 private:
  float alpha_;
  float limit_;
  float shift_;
};

/// Saves the projections, which it takes from `sums`.
struct Activate {
  Swiglu swiglu;
  BySlot sums;  ///< fp32
  BySlot gate_up;
  BySlot active;

  SHEAF_INLINE void operator()(const TileTeam& team, const Run& run, int /*block*/) const {
    const Swiglu activate = swiglu;
    const Tile in = as_tile(sums.of(run));
    with_view(active.of(run), [&](const auto out) {
      const auto saved = view_like(out, gate_up.of(run));
      const auto width = static_cast<Offset>(cols_of(out));
      team.update(run.count, width, [&](Offset r, Offset c, auto put) {
        const float gate = in(r, c);
        const float up = in(r, width + c);
        put(saved(r, c), gate);
        put(saved(r, width + c), up);
        put(out(r, c), activate(gate, up).value);
      });
    });
  }
};

/// Takes the gradient of the activations from `sums`, and computes them again, times the routing weight.
struct ActivateBackward : Activate {
  BySlot d_gate_up;
  View1<const float> probs;
  View1<float> d_probs;

  SHEAF_INLINE void operator()(const TileTeam& team, const Run& run, int /*block*/) const {
    const Swiglu activate = swiglu;
    const Tile d_out = as_tile(sums.of(run));
    with_view(active.of(run), [&](const auto out) {
      const auto in = view_like(out, gate_up.of(run));
      const auto d_in = view_like(out, d_gate_up.of(run));
      const auto width = static_cast<Offset>(cols_of(out));
      const auto term = [&](Offset r, Offset c, auto put) {
        const Activation at = activate(widened(in(r, c)), widened(in(r, width + c)));
        const float d_active = d_out(r, c);
        const float prob = probs(run.first + r);
        put(d_in(r, c), prob * d_active * at.by_gate);
        put(d_in(r, width + c), prob * d_active * at.by_up);
        put(out(r, c), prob * at.value);
        return d_active * at.value;
      };
      team.sum_rows(run.count, width, term, [&](Offset r, float sum) { d_probs(run.first + r) = sum; });
    });
  }
};

/// grad = leftᵀ · right, over each expert's slots. An idle expert's GEMM has no terms, and is zero. A task is
/// a block of one expert's gradient.
struct WeightGrad {
  DispatchView dispatch;
  ByExpert grad;
  BySlot left;
  BySlot right;
  bool accumulate;

  SHEAF_INLINE int blocks_down() const { return static_cast<int>(ceil_div(grad.rows_each, task_rows)); }
  SHEAF_INLINE int blocks_across() const {
    return static_cast<int>(ceil_div(grad.matrix.cols, task_cols(grad.matrix.cols)));
  }

  KOKKOS_FUNCTION void operator()(const TileTeam& team, int task) const {
    const int expert = task / blocks_across() / blocks_down();
    const Run run{expert, dispatch.first_slot(expert), dispatch.count(expert)};
    const Index top = task / blocks_across() % blocks_down() * task_rows;
    const Index first = task % blocks_across() * task_cols(grad.matrix.cols);
    const Index rows = Kokkos::min(grad.rows_each - top, Index{task_rows});
    const Index cols = Kokkos::min(grad.matrix.cols - first, task_cols(grad.matrix.cols));
    team.multiply(block(grad.of(run), top, rows, first, cols), transposed(col_block(left.of(run), top, rows)),
                  col_block(right.of(run), first, cols), accumulate);
  }
};

/// Sums each row's results in the order of its choices: weighted in the forward pass, and plain in
/// the backward pass.
template <class T, class V>
void combine_as(const Device& device, const DispatchView& dispatch, const Matrix& by_slot, const Matrix& sums,
                bool forward, bool add) {
  const auto results = view_of<const T>(by_slot);
  const auto out = view_of<T>(sums);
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

}  // namespace sheaf::experts
