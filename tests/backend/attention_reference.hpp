#pragma once

#include "check/attention.hpp"

namespace sheaf::test {

using check::AttentionProblem;
using check::AttentionResults;

/// The definition, one query at a time.
AttentionResults attention_in_double(const AttentionProblem& problem);

}  // namespace sheaf::test
