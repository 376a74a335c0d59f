#pragma once

#include "backend/communicator.hpp"
#include "data/corpus.hpp"

// Ranks that read different decks or data would train a wrong model without any other sign. So each of
// these compares a digest with the other ranks', and throws `InputError` on all if one differs.

namespace sheaf {

/// Of all tokens and targets, or of a sample where a start would take too long. Checkpoints store it, so it
/// must stay as it is.
std::uint64_t digest_of(const Corpus& corpus);

void check_same_deck(World& world, const Deck& deck);

/// Rank 0 goes first, so that text is tokenized once where the ranks share the cache.
std::unique_ptr<Corpus> open_on_all_ranks(World& world, const std::vector<std::filesystem::path>& sources,
                                          const Deck& deck, const Log& log);

/// The deck's files, or its synthetic documents.
std::unique_ptr<Corpus> open_training_data(World& world, const Deck& deck, const Log& log);

}  // namespace sheaf
