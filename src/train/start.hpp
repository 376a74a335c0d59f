#pragma once

#include "checkpoint/checkpoint.hpp"
#include "data/corpus.hpp"
#include "engine/engine.hpp"

// Chooses the weights that an engine starts with, and logs the choice.

namespace sheaf {

// The next two check that the checkpoint fits the deck. `corpus` is what the model will read; null for a
// prompt.

/// That of `train.init_from`, if the deck names one.
std::optional<Checkpoint> initial_checkpoint(World& world, const Deck& deck, const Corpus* corpus,
                                             const Log& log);

struct ChosenWeights {
  std::optional<Checkpoint> checkpoint;
  Index step = 0;  ///< of the deck's own run
};

/// For a command that only reads the run: its newest checkpoint, or that of `step`. Throws `InputError`
/// rather than fall back on untrained weights, which step 0 asks for.
ChosenWeights choose_weights(World& world, const Deck& deck, const Corpus* corpus, std::optional<Index> step,
                             const Log& log);

/// A run that trains, as far as its start concerns it.
struct StartedRun {
  RunOrigin& origin;             ///< gains the digest of `model.from`, if frozen weights stay there
  std::optional<Index> updates;  ///< if it continues from the checkpoint
};

/// With the weights of `checkpoint`, if there is one; or else of `model.from`, or fresh ones.
std::unique_ptr<Engine> start_engine(const Deck& deck, std::unique_ptr<RankState> rank,
                                     const std::optional<Checkpoint>& checkpoint, const Log& log,
                                     const StartedRun* run = nullptr);

}  // namespace sheaf
