#pragma once

#include "check/experts.hpp"

namespace sheaf::test {

using check::ExpertsProblem;
using check::ExpertsResults;

/// Whether a piece holds the row.
bool uses(const ExpertsProblem& problem, Index row);

/// The definition, one choice at a time.
ExpertsResults experts_in_double(const ExpertsProblem& problem);

}  // namespace sheaf::test
