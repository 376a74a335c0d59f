#include "attention_reference.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace sheaf::test {
namespace {

struct Sums {
  std::vector<double> out;
  std::vector<double> q_grad;
  std::vector<double> k_grad;
  std::vector<double> v_grad;
  std::vector<double> sink_grads;
};

/// One head of one query row, at element `at`, against `count` keys from element `first` on.
void add_query(const AttentionProblem& p, Index at, Index first, Index count, const Sees& sees, Sums& sums) {
  const Index size = p.shape.head_size;
  const Index stride = p.shape.kv_heads * size;
  const double scale = p.shape.scale != 0 ? p.shape.scale : 1 / std::sqrt(static_cast<double>(size));
  const auto dot = [&](const float* a, const float* b) {
    double sum = 0;
    for (Index c = 0; c < size; ++c) sum += double{a[c]} * b[c];
    return sum;
  };

  std::vector<double> weights(count);
  std::vector<double> weight_grads(count);
  for (Index j = 0; j < count; ++j) {
    weights[j] = scale * dot(&p.q[at], &p.k[first + j * stride]);
    if (sees && !sees(at / size / p.shape.query_heads, j)) weights[j] = -INFINITY;
    weight_grads[j] = dot(&p.out_grad[at], &p.v[first + j * stride]);
  }
  const double sink = p.shape.sinks ? p.sinks[at / size % p.shape.query_heads] : -INFINITY;
  const double peak = std::max(std::ranges::max(weights), sink);
  for (double& weight : weights) weight = std::exp(weight - peak);
  const double total = std::accumulate(weights.begin(), weights.end(), std::exp(sink - peak));
  for (double& weight : weights) weight /= total;
  const double mean = std::inner_product(weights.begin(), weights.end(), weight_grads.begin(), 0.0);
  if (p.shape.sinks) sums.sink_grads[at / size] = -std::exp(sink - peak) / total * mean;

  for (Index j = 0; j < count; ++j) {
    const Index key = first + j * stride;
    const double score_grad = scale * weights[j] * (weight_grads[j] - mean);
    for (Index c = 0; c < size; ++c) {
      sums.out[at + c] += weights[j] * p.v[key + c];
      sums.q_grad[at + c] += score_grad * p.k[key + c];
      sums.k_grad[key + c] += score_grad * p.q[at + c];
      sums.v_grad[key + c] += weights[j] * p.out_grad[at + c];
    }
  }
}

std::vector<float> rounded(const std::vector<double>& values) { return {values.begin(), values.end()}; }

}  // namespace

AttentionResults attention_in_double(const AttentionProblem& problem, const Sees& sees) {
  const AttentionShape& shape = problem.shape;
  const std::vector<double> like_q(problem.q.size());
  const std::vector<double> like_k(problem.k.size());
  Sums sums{like_q, like_q, like_k, like_k, std::vector<double>(shape.query_rows * problem.sinks.size())};
  for (const Piece& piece : problem.queries) {
    for (Index i = 0; i < piece.length; ++i) {
      const Piece& document = problem.keys[piece.document];
      const Index end =
          shape.causal ? std::min<Index>(piece.offset + i + 1, document.length) : document.length;
      const Index count = shape.window > 0 ? std::min(end, shape.window) : end;
      for (Index head = 0; head < shape.query_heads && count > 0; ++head) {
        const Index kv_head = head / (shape.query_heads / shape.kv_heads);
        add_query(problem, ((piece.first_row + i) * shape.query_heads + head) * shape.head_size,
                  ((document.first_row + end - count) * shape.kv_heads + kv_head) * shape.head_size, count,
                  sees, sums);
      }
    }
  }
  return {rounded(sums.out), rounded(sums.q_grad), rounded(sums.k_grad), rounded(sums.v_grad),
          rounded(sums.sink_grads)};
}

}  // namespace sheaf::test
