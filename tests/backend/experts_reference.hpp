#pragma once

#include <cstdint>
#include <vector>

#include "backend/experts.hpp"
#include "core/pieces.hpp"

namespace sheaf::test {

/// A call's routing and inputs on the host, dense and row-major.
struct ExpertsProblem {
  ExpertsShape shape;
  std::vector<Piece> pieces;
  std::vector<std::int32_t> choices;  ///< [rows, top_k]
  std::vector<float> shares;          ///< [rows, top_k]
  std::vector<float> x;
  std::vector<float> gate_up;
  std::vector<float> down;
  std::vector<float> out;  ///< before the call
  std::vector<float> out_grad;

  /// Draws everything, with zeros in unused rows. Each row picks experts in proportion to `appeal`.
  ExpertsProblem(const ExpertsShape& sizes, std::vector<Piece> documents, const std::vector<float>& appeal,
                 std::uint64_t seed = 1);

  bool uses(Index row) const;
};

struct ExpertsResults {
  std::vector<float> out;
  std::vector<float> x_grad;
  std::vector<float> share_grad;  ///< [rows, top_k]; zero for unused rows
  std::vector<float> gate_up_grad;
  std::vector<float> down_grad;
};

/// The definition, one choice at a time.
ExpertsResults experts_in_double(const ExpertsProblem& problem);

}  // namespace sheaf::test
