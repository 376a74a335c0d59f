#pragma once

#include <vector>

#include "backend/delta.hpp"

namespace sheaf::test {

/// The mixer's inputs, or their gradients. Matrices are dense.
struct DeltaValues {
  std::vector<float> projected;
  std::vector<float> conv;
  std::vector<float> a_log;
  std::vector<float> dt_bias;
  std::vector<float> norm;
};

struct DeltaResult {
  std::vector<float> out;
  DeltaValues grads;
};

/// The delta mixer and its backward pass, one token at a time in double precision.
DeltaResult reference_delta(const DeltaShape& shape, const std::vector<Piece>& pieces,
                            const DeltaValues& inputs, const std::vector<float>& d_out);

}  // namespace sheaf::test
