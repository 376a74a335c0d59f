#pragma once

#include "checkpoint/checkpoint.hpp"
#include "data/corpus.hpp"

// Whether a deck still fits a checkpoint.

namespace sheaf {

/// Without a `corpus`, as for evaluation, it says nothing of the data.
RunOrigin origin_of(const Deck& deck, const Corpus* corpus);

/// Throws `InputError`, with the keys that differ, unless the checkpoint's weights are for this model.
void check_same_model(const Checkpoint& checkpoint, const RunOrigin& now);

/// The same for all that a run needs to continue. A `finished` one lets the content of its files change.
void check_same_run(const Checkpoint& checkpoint, const RunOrigin& now, bool finished, const Log& log);

/// Whether `model.from` holds other weights than the run started from.
bool has_other_source(const RunOrigin& before, const RunOrigin& now);

/// Whether the deck names the same limits of steps, epochs and tokens.
bool has_same_length(const RunOrigin& before, const RunOrigin& now);

}  // namespace sheaf
