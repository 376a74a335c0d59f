#pragma once

#include <functional>

#include "check/attention.hpp"

namespace sheaf::test {

using check::AttentionProblem;
using check::AttentionResults;

/// Whether a query's row sees the key at a place in its document.
using Sees = std::function<bool(Index row, Index place)>;

/// The definition, one query at a time. `sees` is optional, and for attention without a window.
AttentionResults attention_in_double(const AttentionProblem& problem, const Sees& sees = {});

}  // namespace sheaf::test
