#pragma once

#include "data/corpus.hpp"

namespace sheaf {

/// Opens `deck.data.train` without its held-out share, and mixes its sources if they have shares.
std::unique_ptr<Corpus> open_training_corpus(const Deck& deck, const Log& log);

/// Opens `deck.data.eval`, or the held-out share of `deck.data.train`. The deck must have one of them.
std::unique_ptr<Corpus> open_evaluation_corpus(const Deck& deck, const Log& log);

}  // namespace sheaf
