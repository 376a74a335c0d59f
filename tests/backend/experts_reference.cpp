#include "experts_reference.hpp"

#include <algorithm>
#include <cmath>

namespace sheaf::test {
namespace {

struct Sums {
  std::vector<double> out;
  std::vector<double> x_grad;
  std::vector<double> share_grad;
  std::vector<double> gate_up_grad;
  std::vector<double> down_grad;
  std::vector<double> gate_up_bias_grad;
  std::vector<double> down_bias_grad;
};

void add_choice(const ExpertsProblem& p, Index choice, Sums& sums) {
  const Index hidden = p.shape.hidden;
  const Index width = p.shape.width;
  const Index row = choice / p.shape.top_k * hidden;
  const Index expert = p.choices[choice];
  const double prob = p.probs[choice];
  const ClampedSwiglu kind = p.shape.clamped;
  // A clamp's slope jumps, so here it matters that the projections are rounded to the model's type.
  const auto is_clamped = [&](double value) {
    const auto single = static_cast<float>(value);
    return kind.limit > 0 &&
           (p.shape.type == DType::f32 ? single : static_cast<float>(Bf16(single))) > kind.limit;
  };
  for (Index i = 0; i < p.biased.count; ++i) {
    const Index at = row + p.biased.first + i;
    const double bias = p.down_bias[expert * p.biased.count + i];
    sums.out[at] += prob * bias;
    sums.share_grad[choice] += bias * p.out_grad[at];
    sums.down_bias_grad[expert * p.biased.count + i] += prob * p.out_grad[at];
  }
  for (Index unit = 0; unit < width; ++unit) {
    const Index gate_row = (expert * 2 * width + unit) * hidden;
    const Index up_row = gate_row + width * hidden;
    const auto down_at = [&](Index c) { return (expert * hidden + c) * width + unit; };
    double gate = p.shape.biases ? p.gate_up_bias[gate_row / hidden] : 0;
    double up = p.shape.biases ? p.gate_up_bias[up_row / hidden] : 0;
    double grad = 0;
    for (Index c = 0; c < hidden; ++c) {
      gate += double{p.gate_up[gate_row + c]} * p.x[row + c];
      up += double{p.gate_up[up_row + c]} * p.x[row + c];
      grad += double{p.down[down_at(c)]} * p.out_grad[row + c];
    }
    const double gate_slope = is_clamped(gate) ? 0 : 1;
    const double up_slope = is_clamped(std::abs(up)) ? 0 : 1;
    const double alpha = kind.limit > 0 ? kind.alpha : 1;
    if (kind.limit > 0) {
      gate = std::min<double>(gate, kind.limit);
      up = std::clamp<double>(up, -kind.limit, kind.limit) + 1;
    }
    const double sigmoid = 1 / (1 + std::exp(-alpha * gate));
    const double activation = gate * sigmoid * up;
    const double gate_grad = prob * grad * up * sigmoid * (1 + alpha * gate * (1 - sigmoid)) * gate_slope;
    const double up_grad = prob * grad * gate * sigmoid * up_slope;
    if (p.shape.biases) {
      sums.gate_up_bias_grad[gate_row / hidden] += gate_grad;
      sums.gate_up_bias_grad[up_row / hidden] += up_grad;
    }
    sums.share_grad[choice] += grad * activation;
    for (Index c = 0; c < hidden; ++c) {
      sums.out[row + c] += prob * activation * p.down[down_at(c)];
      sums.down_grad[down_at(c)] += prob * activation * p.out_grad[row + c];
      sums.x_grad[row + c] += gate_grad * p.gate_up[gate_row + c] + up_grad * p.gate_up[up_row + c];
      sums.gate_up_grad[gate_row + c] += gate_grad * p.x[row + c];
      sums.gate_up_grad[up_row + c] += up_grad * p.x[row + c];
    }
  }
}

}  // namespace

bool uses(const ExpertsProblem& problem, Index row) {
  return std::ranges::any_of(problem.pieces, [&](const Piece& piece) {
    return row >= piece.first_row && row < piece.first_row + piece.length;
  });
}

ExpertsResults experts_in_double(const ExpertsProblem& problem) {
  const auto like = [](const std::vector<float>& values) { return std::vector<double>(values.size()); };
  Sums sums{{problem.out.begin(), problem.out.end()},
            like(problem.x),
            like(problem.probs),
            like(problem.gate_up),
            like(problem.down),
            like(problem.gate_up_bias),
            like(problem.down_bias)};
  for (Index choice = 0; choice < std::ssize(problem.choices); ++choice) {
    if (uses(problem, choice / problem.shape.top_k)) add_choice(problem, choice, sums);
  }
  const auto floats = [](const std::vector<double>& all) {
    return std::vector<float>(all.begin(), all.end());
  };
  return {floats(sums.out),           floats(sums.x_grad),    floats(sums.share_grad),
          floats(sums.gate_up_grad),  floats(sums.down_grad), floats(sums.gate_up_bias_grad),
          floats(sums.down_bias_grad)};
}

}  // namespace sheaf::test
