#pragma once

#include "checkpoint/checkpoint.hpp"
#include "data/corpus.hpp"
#include "engine/sizing.hpp"

// Whether a deck still fits a checkpoint.

namespace sheaf {

/// Whether a new phase may change this key of `RunOrigin::fixed`.
bool is_of_phase(std::string_view key);
/// Those of them after whose change the data's order starts anew.
bool decides_packs(std::string_view key);

/// All ranks call it. The digest of frozen weights is left to `start_engine`.
RunOrigin origin_of(World& world, const Deck& deck, const Corpus& corpus);

/// Throws `InputError`, with the keys that differ, unless the checkpoint's weights are for the deck's model
/// and tokenizer. `corpus` is what they will read; null for a prompt.
void check_same_model(const Checkpoint& checkpoint, const Deck& deck, const Corpus* corpus);

/// The same for the end token and the chat template. A new run may have another template, and an end token
/// that its deck names.
void check_same_markup(const Checkpoint& checkpoint, const Deck& deck, bool is_new_run);

/// The same for all that a run needs to continue.
void check_same_run(const Checkpoint& checkpoint, const RunOrigin& now);

/// Logs the other settings that differ. If the job has no step to take, none may.
void check_changes(const Checkpoint& checkpoint, const RunOrigin& now, bool takes_no_step, const Log& log);

/// Throws `InputError` unless `data.held_out` takes the documents that the checkpoint's run left out.
/// `training` holds the others.
void check_same_split(const Checkpoint& checkpoint, const Deck& deck, const Corpus& training);

/// Adds what a run must not forget when it continues without the source's weights, the tokenizer or
/// `train.init_from`.
void carry_over(const RunOrigin& before, RunOrigin& now);

/// Whether `model.from` holds other weights than the run started from.
bool has_other_source(World& world, const RunOrigin& before, const Deck& deck);

/// The sizes that the checkpoint's job chose, if this one has its ranks and all settings that bear on them.
std::optional<Sizes> recorded_sizes(const RunOrigin& before, const RunOrigin& now, Index ranks);
void record_sizes(const Sizes& sizes, Index ranks, RunOrigin& origin);

/// Whether the deck names the same limits of steps, epochs and tokens.
bool has_same_length(const RunOrigin& before, const RunOrigin& now);

}  // namespace sheaf
