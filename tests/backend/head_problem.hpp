#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/random.hpp"
#include "forms.hpp"

namespace sheaf::test::heads {

using Form = FormOf<Head, HeadShape>;

inline constexpr float scale = 0.375F;

struct Problem {
  HeadShape shape;
  std::vector<float> x;
  std::vector<float> weight;
  std::vector<std::int32_t> targets;

  /// Every seventh row has no target. The first and the last token are targets too.
  explicit Problem(const HeadShape& sizes, std::uint64_t seed = 1)
      : shape(sizes),
        x(normal_values(shape.rows * shape.hidden, 3 * seed)),
        weight(normal_values(shape.vocabulary * shape.hidden, 3 * seed + 1,
                             1 / std::sqrt(static_cast<float>(shape.hidden)))) {
    const Random random(3 * seed + 2);
    for (Index row = 0; row < shape.rows; ++row) {
      const Index drawn = row < 2 ? row * (shape.vocabulary - 1) : Index(random.bits(row) % shape.vocabulary);
      targets.push_back((row + seed) % 7 == 6 ? -100 : static_cast<std::int32_t>(drawn));
    }
  }
};

struct Results {
  std::vector<float> losses;
  std::vector<float> x_grad;
  std::vector<float> weight_grad;
};

/// The definition, one row at a time.
inline Results in_double(const Problem& p) {
  const Index hidden = p.shape.hidden;
  std::vector<float> losses(p.shape.rows);
  std::vector<double> x_grad(p.x.size());
  std::vector<double> weight_grad(p.weight.size());
  std::vector<double> logits(p.shape.vocabulary);
  for (Index row = 0; row < p.shape.rows; ++row) {
    if (p.targets[row] < 0) continue;
    const float* x = &p.x[row * hidden];
    for (Index token = 0; token < p.shape.vocabulary; ++token) {
      logits[token] = std::inner_product(x, x + hidden, &p.weight[token * hidden], 0.0, std::plus<double>(),
                                         std::multiplies<double>());
    }
    const double peak = std::ranges::max(logits);
    double sum = 0;
    for (const double logit : logits) sum += std::exp(logit - peak);
    losses[row] = static_cast<float>(peak - logits[p.targets[row]] + std::log(sum));
    for (Index token = 0; token < p.shape.vocabulary; ++token) {
      const double grad = scale * (std::exp(logits[token] - peak) / sum - (token == p.targets[row] ? 1 : 0));
      for (Index c = 0; c < hidden; ++c) {
        x_grad[row * hidden + c] += grad * p.weight[token * hidden + c];
        weight_grad[token * hidden + c] += grad * x[c];
      }
    }
  }
  return {losses, {x_grad.begin(), x_grad.end()}, {weight_grad.begin(), weight_grad.end()}};
}

/// A problem on the device. Outputs and workspace start as NaN.
class Run {
 public:
  Run(Head& head, const Problem& problem) : head_(head), targets_(rig_.array(problem.targets)) {
    const HeadShape& shape = problem.shape;
    losses_ = rig_.matrix(DType::f32, 1, shape.rows);
    args = {.x = with_margin(rig_, shape.type, shape.rows, shape.hidden, 8),
            .weight = rig_.matrix(shape.type, shape.vocabulary, shape.hidden),
            .targets = targets_,
            .losses = static_cast<float*>(losses_.data),
            .workspace = {.scratch = rig_.poisoned(head.scratch_bytes())}};
    grads = {.scale = rig_.array(std::vector{scale}),
             .x = with_margin(rig_, shape.type, shape.rows, shape.hidden, 16),
             .weight = rig_.matrix(DType::f32, shape.vocabulary, shape.hidden)};
    load(problem);
  }

  void load(const Problem& problem) const {
    write(args.x, problem.x);
    write(args.weight, problem.weight);
    device().upload<std::int32_t>(targets_, problem.targets);
  }

  void clear() const {
    for (const Matrix& m : {losses_, grads.x, grads.weight}) write(m, std::vector<float>(m.rows * m.cols));
    device().fill(args.workspace.scratch, 0, head_.scratch_bytes());
  }

  std::vector<float> losses_alone() const {
    head_.forward(args);
    return read(losses_);
  }

  void enqueue() const { head_.forward_backward(args, grads); }
  Results results() const { return {read(losses_), read(grads.x), read(grads.weight)}; }

  Results operator()() const {
    enqueue();
    return results();
  }

  HeadArgs args;
  HeadGrads grads;

 private:
  Head& head_;
  Rig rig_;
  std::int32_t* targets_;
  Matrix losses_;
};

inline void check_close(const Results& got, const Results& expected, double limit) {
  CHECK(relative_error(got.losses, expected.losses) < limit);
  CHECK(relative_error(got.x_grad, expected.x_grad) < limit);
  CHECK(relative_error(got.weight_grad, expected.weight_grad) < limit);
}

inline void check_same_bits(const Results& got, const Results& expected) {
  CHECK(same_bits(got.losses, expected.losses));
  CHECK(same_bits(got.x_grad, expected.x_grad));
  CHECK(same_bits(got.weight_grad, expected.weight_grad));
}

}  // namespace sheaf::test::heads
