#pragma once

#include "core/log.hpp"
#include "deck/deck.hpp"

namespace sheaf {

/// What a check of the data has read.
struct Verified {
  Index files = 0;
  Index documents = 0;  ///< good ones
  Index images = 0;     ///< in those
  Index faults = 0;
};

/// Reads all of `data.train` and `data.eval` on all cores, with every image decoded, and uses no cache.
/// `report` gets each bad record as `FILE:LINE: cause` and each unreadable file, in order, on the calling
/// thread. A fault of the deck, such as a tokenizer that does not load, is thrown as an `InputError`.
Verified verify_data(const Deck& deck, const Log& report, const Log& log);

}  // namespace sheaf
