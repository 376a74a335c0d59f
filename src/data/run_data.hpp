#pragma once

#include "data/corpus.hpp"

namespace sheaf {

/// Opens `deck.data.train` without its held-out share, and mixes its sources if they have shares.
std::unique_ptr<Corpus> open_training_corpus(const Deck& deck, const Log& log);

/// A source of `deck.data.train`, without its held-out share. Data without shares is one source.
struct TrainingSource {
  std::string name;
  double share = 1;  ///< of an epoch's tokens; they add up to 1
  Index tokens = 0;  ///< in one pass over it, images' included
  std::unique_ptr<Corpus> corpus;
};

/// In the order in which `open_training_corpus` has their documents.
std::vector<TrainingSource> open_training_sources(const Deck& deck, const Log& log);

/// Opens `deck.data.eval`, or the held-out share of `deck.data.train`. The deck must have one of them.
std::unique_ptr<Corpus> open_evaluation_corpus(const Deck& deck, const Log& log);

}  // namespace sheaf
