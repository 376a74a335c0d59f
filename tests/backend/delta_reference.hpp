#pragma once

#include <vector>

#include "check/delta.hpp"

namespace sheaf::test {

using check::DeltaResult;
using check::DeltaValues;

/// The delta mixer and its backward pass, one token at a time in double precision.
DeltaResult reference_delta(const DeltaShape& shape, const std::vector<Piece>& pieces,
                            const DeltaValues& inputs, const std::vector<float>& d_out);

}  // namespace sheaf::test
