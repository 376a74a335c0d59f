#pragma once

#include <algorithm>

#include "experts_reference.hpp"
#include "forms.hpp"

namespace sheaf::test::routed {

using Problem = ExpertsProblem;
using Results = ExpertsResults;
using Form = FormOf<Experts, ExpertsShape>;

/// Rounding to bf16 has a relative error of about 1.7e-3. A result goes through up to six such roundings, and
/// so does the one that it is compared with.
inline double tolerance(DType type) { return type == DType::f32 ? 1e-5 : 8e-3; }

/// A problem on the device. Outputs and workspace start as NaN.
class Run {
 public:
  Run(Experts& experts, const Problem& problem)
      : experts_(experts), table_(rig_.table(problem.pieces, problem.shape.rows)) {
    const ExpertsShape& shape = problem.shape;
    const auto rows = [&](Index margin) {
      return with_margin(rig_, shape.type, shape.rows, shape.hidden, margin);
    };
    const auto gate_up = [&](DType type) {
      return rig_.matrix(type, shape.experts * 2 * shape.width, shape.hidden);
    };
    const auto down = [&](DType type) {
      return rig_.matrix(type, shape.experts * shape.hidden, shape.width);
    };
    args = {.dispatch = rig_.dispatch(table_, problem.choices, problem.shares, shape.experts,
                                      experts.slot_alignment()),
            .x = rows(8),
            .gate_up = gate_up(shape.type),
            .down = down(shape.type),
            .out = rows(16),
            .workspace = {rig_.poisoned(experts.saved_bytes()), rig_.poisoned(experts.scratch_bytes())}};
    grads = {.out = rows(24),
             .x = rows(32),
             .share = static_cast<float*>(rig_.poisoned(args.dispatch.slots * size_of(DType::f32))),
             .gate_up = gate_up(DType::f32),
             .down = down(DType::f32)};
    load(problem);
  }

  void load(const Problem& problem) const {
    write(table_, problem.pieces);
    write(args.dispatch, table_, problem.choices, problem.shares);
    write(args.x, problem.x);
    write(args.gate_up, problem.gate_up);
    write(args.down, problem.down);
    write(args.out, problem.out);
    write(grads.out, problem.out_grad);
  }

  void clear() const {
    for (const Matrix& m : {grads.x, grads.gate_up, grads.down})
      write(m, std::vector<float>(m.rows * m.cols));
    device().fill(grads.share, 0, args.dispatch.slots * size_of(DType::f32));
    device().fill(args.workspace.saved, 0, experts_.saved_bytes());
    device().fill(args.workspace.scratch, 0, experts_.scratch_bytes());
  }

  /// Others use the scratch memory between the two passes.
  void enqueue(std::uint8_t litter = 0xff) const {
    experts_.forward(args);
    device().fill(args.workspace.scratch, litter, experts_.scratch_bytes());
    experts_.backward(args, grads);
  }

  Results results() const {
    const std::vector<float> of_slots = device().download(grads.share, args.dispatch.slots);
    std::vector<float> of_choices;
    for (const Index slot : device().download(args.dispatch.slot_of, args.x.rows * args.dispatch.top_k)) {
      of_choices.push_back(slot < 0 ? 0 : of_slots[slot]);
    }
    return {read(args.out), read(grads.x), of_choices, read(grads.gate_up), read(grads.down)};
  }

  Results operator()() const {
    enqueue();
    return results();
  }

  ExpertsArgs args;
  ExpertsGrads grads;

 private:
  Experts& experts_;
  Rig rig_;
  PieceTable table_;
};

inline void check_close(const Results& got, const Results& expected, double limit) {
  CHECK(relative_error(got.out, expected.out) < limit);
  CHECK(relative_error(got.x_grad, expected.x_grad) < limit);
  CHECK(relative_error(got.share_grad, expected.share_grad) < limit);
  CHECK(relative_error(got.gate_up_grad, expected.gate_up_grad) < limit);
  CHECK(relative_error(got.down_grad, expected.down_grad) < limit);
}

inline void check_same_bits(const Results& got, const Results& expected) {
  CHECK(same_bits(got.out, expected.out));
  CHECK(same_bits(got.x_grad, expected.x_grad));
  CHECK(same_bits(got.share_grad, expected.share_grad));
  CHECK(same_bits(got.gate_up_grad, expected.gate_up_grad));
  CHECK(same_bits(got.down_grad, expected.down_grad));
}

inline void check_unused_rows(const Results& got, const Problem& problem) {
  Index nonzero = 0;
  for (Index i = 0; i < std::ssize(got.out); ++i) {
    if (!problem.uses(i / problem.shape.hidden) && (got.out[i] != 0 || got.x_grad[i] != 0)) ++nonzero;
  }
  CHECK(nonzero == 0);
}

/// Five experts with a wide range of loads, one of them idle, and unused rows.
inline Problem uneven(DType type, Index hidden, Index width, std::uint64_t seed = 1) {
  std::vector<float> appeal{10, 0, 1, 0.1F, 3};
  std::rotate(appeal.begin(), appeal.begin() + static_cast<Index>(seed % 5), appeal.end());
  const auto first = static_cast<Index>(60 + 9 * seed);
  return {{type, 5, 2, hidden, width, 300}, pieces_of({first, 0, 1, 190}, 3), appeal, seed};
}

}  // namespace sheaf::test::routed
