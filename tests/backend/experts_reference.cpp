#include "experts_reference.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/random.hpp"
#include "support/rig.hpp"

namespace sheaf::test {
namespace {

struct Sums {
  std::vector<double> out;
  std::vector<double> x_grad;
  std::vector<double> share_grad;
  std::vector<double> gate_up_grad;
  std::vector<double> down_grad;
};

void add_choice(const ExpertsProblem& p, Index choice, Sums& sums) {
  const Index hidden = p.shape.hidden;
  const Index width = p.shape.width;
  const Index row = choice / p.shape.top_k * hidden;
  const Index expert = p.choices[choice];
  const double share = p.shares[choice];
  for (Index unit = 0; unit < width; ++unit) {
    const Index gate_row = (expert * 2 * width + unit) * hidden;
    const Index up_row = gate_row + width * hidden;
    const auto down_at = [&](Index c) { return (expert * hidden + c) * width + unit; };
    double gate = 0;
    double up = 0;
    double grad = 0;
    for (Index c = 0; c < hidden; ++c) {
      gate += double{p.gate_up[gate_row + c]} * p.x[row + c];
      up += double{p.gate_up[up_row + c]} * p.x[row + c];
      grad += double{p.down[down_at(c)]} * p.out_grad[row + c];
    }
    const double sigmoid = 1 / (1 + std::exp(-gate));
    const double activation = gate * sigmoid * up;
    const double gate_grad = share * grad * up * sigmoid * (1 + gate * (1 - sigmoid));
    const double up_grad = share * grad * gate * sigmoid;
    sums.share_grad[choice] += grad * activation;
    for (Index c = 0; c < hidden; ++c) {
      sums.out[row + c] += share * activation * p.down[down_at(c)];
      sums.down_grad[down_at(c)] += share * activation * p.out_grad[row + c];
      sums.x_grad[row + c] += gate_grad * p.gate_up[gate_row + c] + up_grad * p.gate_up[up_row + c];
      sums.gate_up_grad[gate_row + c] += gate_grad * p.x[row + c];
      sums.gate_up_grad[up_row + c] += up_grad * p.x[row + c];
    }
  }
}

}  // namespace

ExpertsProblem::ExpertsProblem(const ExpertsShape& sizes, std::vector<Piece> documents,
                               const std::vector<float>& appeal, std::uint64_t seed)
    : shape(sizes), pieces(std::move(documents)) {
  const auto rows = [&](std::uint64_t stream, float deviation) {
    std::vector<float> values = normal_values(shape.rows * shape.hidden, 8 * seed + stream, deviation);
    for (Index row = 0; row < shape.rows; ++row) {
      if (!uses(row)) std::fill_n(&values[row * shape.hidden], shape.hidden, 0.0F);
    }
    return values;
  };
  x = rows(0, 1);
  out = rows(1, 0.5F);
  out_grad = rows(2, 1);
  const Index weights = shape.experts * shape.width * shape.hidden;
  gate_up = normal_values(2 * weights, 8 * seed + 3, 1.5F / std::sqrt(static_cast<float>(shape.hidden)));
  down = normal_values(weights, 8 * seed + 4, 1 / std::sqrt(static_cast<float>(shape.width)));

  const Random random(8 * seed + 5);
  std::uint64_t draw = 0;
  std::vector<double> arrival(shape.experts);
  for (Index row = 0; row < shape.rows; ++row) {
    // The first to arrive, at exponential times, are a sample in proportion to the rates.
    for (Index e = 0; e < shape.experts; ++e)
      arrival[e] = (1e-9 - std::log1p(-random.uniform(draw++))) / appeal[e];
    for (Index k = 0; k < shape.top_k; ++k) {
      const auto first = std::ranges::min_element(arrival);
      choices.push_back(static_cast<std::int32_t>(first - arrival.begin()));
      shares.push_back(0.1F + static_cast<float>(random.uniform(draw++)));
      *first = INFINITY;
    }
  }
}

bool ExpertsProblem::uses(Index row) const {
  return std::ranges::any_of(pieces, [&](const Piece& piece) {
    return row >= piece.first_row && row < piece.first_row + piece.length;
  });
}

ExpertsResults experts_in_double(const ExpertsProblem& problem) {
  const auto like = [](const std::vector<float>& values) { return std::vector<double>(values.size()); };
  Sums sums{{problem.out.begin(), problem.out.end()},
            like(problem.x),
            like(problem.shares),
            like(problem.gate_up),
            like(problem.down)};
  for (Index choice = 0; choice < std::ssize(problem.choices); ++choice) {
    if (problem.uses(choice / problem.shape.top_k)) add_choice(problem, choice, sums);
  }
  const auto floats = [](const std::vector<double>& all) {
    return std::vector<float>(all.begin(), all.end());
  };
  return {floats(sums.out), floats(sums.x_grad), floats(sums.share_grad), floats(sums.gate_up_grad),
          floats(sums.down_grad)};
}

}  // namespace sheaf::test
