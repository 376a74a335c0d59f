#pragma once

#include <algorithm>
#include <utility>

#include "experts_reference.hpp"
#include "forms.hpp"

namespace sheaf::test::routed {

using Problem = ExpertsProblem;
using Results = ExpertsResults;
using Form = FormOf<Experts, ExpertsShape>;

using Run = RunOn<check::ExpertsRun>;

inline constexpr auto tolerance = check::experts_bound;

inline void check_close(const Results& got, const Results& expected, double limit) {
  CHECK(relative_error(got.out, expected.out) < limit);
  CHECK(relative_error(got.x_grad, expected.x_grad) < limit);
  CHECK(relative_error(got.share_grad, expected.share_grad) < limit);
  CHECK(relative_error(got.gate_up_grad, expected.gate_up_grad) < limit);
  CHECK(relative_error(got.down_grad, expected.down_grad) < limit);
  CHECK(relative_error(got.gate_up_bias_grad, expected.gate_up_bias_grad) < limit);
  CHECK(relative_error(got.down_bias_grad, expected.down_bias_grad) < limit);
}

inline void check_same_bits(const Results& got, const Results& expected) {
  CHECK(same_bits(got.out, expected.out));
  CHECK(same_bits(got.x_grad, expected.x_grad));
  CHECK(same_bits(got.share_grad, expected.share_grad));
  CHECK(same_bits(got.gate_up_grad, expected.gate_up_grad));
  CHECK(same_bits(got.down_grad, expected.down_grad));
  CHECK(same_bits(got.gate_up_bias_grad, expected.gate_up_bias_grad));
  CHECK(same_bits(got.down_bias_grad, expected.down_bias_grad));
}

/// Without either weight's gradient, and without both.
inline void check_frozen(Experts& experts, const Problem& problem) {
  const Results trained = Run(experts, problem)();
  for (const auto& [gate_up, down] : {std::pair{true, false}, {false, true}, {false, false}}) {
    CAPTURE(gate_up, down);
    Run run(experts, problem);
    const ExpertsGrads all = run.grads;
    Results expected = trained;
    if (!gate_up) expected.gate_up_grad = read(std::exchange(run.grads.gate_up, {}));
    if (!down) expected.down_grad = read(std::exchange(run.grads.down, {}));
    run.enqueue();
    run.grads = all;
    check_same_bits(run.results(), expected);
  }
}

inline void check_unused_rows(const Results& got, const Problem& problem) {
  Index nonzero = 0;
  for (Index i = 0; i < std::ssize(got.out); ++i) {
    if (!uses(problem, i / problem.shape.hidden) && (got.out[i] != 0 || got.x_grad[i] != 0)) ++nonzero;
  }
  CHECK(nonzero == 0);
}

/// Holds adapters on either matrix or both to the definition, on weights that have them merged in.
inline void check_adapters(const Form& form, Problem problem, Index rank, double limit) {
  ExpertsShape& shape = problem.shape;
  shape.rank = rank;
  shape.frozen = true;
  const Offer<Experts> offer = form.make(shape);
  constexpr float scale = 0.75F;
  for (const auto& [on_gate_up, on_down] : {std::pair{true, true}, {true, false}, {false, true}}) {
    CAPTURE(form.label, rank, on_gate_up, on_down);
    Rig rig;
    Run run(*offer.operation, problem);
    const ExpertsGrads of_weights = run.grads;
    run.grads.gate_up = run.grads.down = {};
    run.args.adapter_scale = scale;
    if (offer.operation->runs_in_fp8()) {
      run.args.gate_up_codes = hold_in_fp8(*form.backend, rig, run.args.gate_up);
      run.args.down_codes = hold_in_fp8(*form.backend, rig, run.args.down);
    }
    // Calls `visit` with the places of a term's weight and of its factors in A and in B.
    const auto each_term = [&](const ExpertAdapter& adapter, const auto& visit) {
      const Index inputs = adapter.a.rows / shape.experts;
      for (Index i = 0; i < adapter.b.rows * inputs * rank; ++i) {
        const Index output = i / rank / inputs;
        const Index input = output / (adapter.b.rows / shape.experts) * inputs + i / rank % inputs;
        visit(i / rank, input * rank + i % rank, output * rank + i % rank);
      }
    };
    const auto adapt = [&](ExpertAdapter ExpertAdapters::* which, std::vector<float>& weights, Index inputs) {
      const Index a_rows = shape.experts * inputs;
      const Index b_rows = std::ssize(weights) / inputs;
      const std::vector<float> a =
          normal_values(a_rows * rank, 91, 1 / std::sqrt(static_cast<float>(inputs)));
      const std::vector<float> b = normal_values(b_rows * rank, 92, 1 / std::sqrt(static_cast<float>(rank)));
      run.args.adapters.*
          which = {rig.matrix(shape.type, a_rows, rank, a), rig.matrix(shape.type, b_rows, rank, b)};
      run.grads.adapters.*
          which = {rig.matrix(DType::f32, a_rows, rank), rig.matrix(DType::f32, b_rows, rank)};
      each_term(run.args.adapters.*which,
                [&](Index w, Index i, Index o) { weights[w] += scale * a[i] * b[o]; });
    };
    Problem merged = problem;
    if (on_gate_up) adapt(&ExpertAdapters::gate_up, merged.gate_up, shape.hidden);
    if (on_down) adapt(&ExpertAdapters::down, merged.down, shape.width);
    const Results exact = experts_in_double(merged);
    const auto check_grads = [&](ExpertAdapter ExpertAdapters::* which, const std::vector<float>& grad,
                                 float times) {
      const std::vector<float> a = read((run.args.adapters.*which).a);
      const std::vector<float> b = read((run.args.adapters.*which).b);
      std::vector<float> d_a(a.size());
      std::vector<float> d_b(b.size());
      each_term(run.args.adapters.*which, [&](Index w, Index i, Index o) {
        d_a[i] += times * scale * grad[w] * b[o];
        d_b[o] += times * scale * grad[w] * a[i];
      });
      CHECK(relative_error(read((run.grads.adapters.*which).a), d_a) < limit);
      CHECK(relative_error(read((run.grads.adapters.*which).b), d_b) < limit);
    };
    for (const float times : {1.0F, 2.0F}) {
      write(run.args.out, problem.out);
      run.enqueue();
      if (on_gate_up) check_grads(&ExpertAdapters::gate_up, exact.gate_up_grad, times);
      if (on_down) check_grads(&ExpertAdapters::down, exact.down_grad, times);
      run.grads.accumulate = true;
    }
    run.grads = of_weights;
    const Results got = run.results();
    check_close({got.out, got.x_grad, got.share_grad, exact.gate_up_grad, exact.down_grad,
                 exact.gate_up_bias_grad, exact.down_bias_grad},
                exact, limit);
    check_unused_rows(got, problem);
  }
}

/// Five experts with a wide range of loads, one of them idle, and unused rows.
inline Problem uneven(DType type, Index hidden, Index width, std::uint64_t seed = 1, bool biases = false) {
  std::vector<float> appeal{10, 0, 1, 0.1F, 3};
  std::rotate(appeal.begin(), appeal.begin() + static_cast<Index>(seed % 5), appeal.end());
  const auto first = static_cast<Index>(60 + 9 * seed);
  ExpertsShape shape{type, 5, 2, hidden, width, 300};
  shape.biases = biases;
  return {shape, pieces_of({first, 0, 1, 190}, 3), appeal, seed};
}

}  // namespace sheaf::test::routed
