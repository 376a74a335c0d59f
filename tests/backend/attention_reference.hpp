#pragma once

#include <cstdint>
#include <vector>

#include "backend/attention.hpp"

namespace sheaf::test {

/// A call's tables and inputs on the host, dense and row-major.
struct AttentionProblem {
  AttentionShape shape;
  std::vector<Piece> queries;
  std::vector<Piece> keys;
  bool one_table = false;
  std::vector<float> q;
  std::vector<float> k;
  std::vector<float> v;
  std::vector<float> out_grad;

  /// Draws the inputs, with zeros in unused rows.
  void draw(std::uint64_t seed);
};

struct AttentionResults {
  std::vector<float> out;
  std::vector<float> q_grad;
  std::vector<float> k_grad;
  std::vector<float> v_grad;
};

/// The definition, one query at a time.
AttentionResults attention_in_double(const AttentionProblem& problem);

/// Zeros in the rows that no piece holds.
std::vector<float> used_rows_of(const std::vector<float>& values, const std::vector<Piece>& pieces,
                                Index cols);

}  // namespace sheaf::test
