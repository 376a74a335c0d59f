#pragma once

#include "train/plan.hpp"

// How large a pass is: what `plan_run` goes by, and what a plan for ranks that are not here must go by too.

namespace sheaf {

/// The packs in a pass that are worth trying, the most first. Throws `InputError` for a pass past the limit.
std::vector<Index> pass_sizes(const Deck& deck, const Mesh& mesh);

/// What a plan may take of a rank's `memory_bytes`. The rest is left for the runtime.
Index room_in(Index memory_bytes, const Device& device);

/// Advice for a plan that does not fit in `room` bytes.
std::string ways_to_fit(const Plan& plan, Index room);

/// The rows, over all context ranks, that a pass with `rows_in_use` runs.
Index rows_to_run(const Plan& plan, Index rows_in_use);

}  // namespace sheaf
