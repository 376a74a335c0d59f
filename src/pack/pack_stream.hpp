#pragma once

#include <cstdint>
#include <optional>

#include "data/corpus.hpp"
#include "pack/pack.hpp"

namespace sheaf {

/// The packs of one epoch: a function of the corpus, the seed, the epoch and the packing keys alone.
class PackStream {
 public:
  PackStream(const Corpus& corpus, const PackingKeys& keys, bool shuffle, std::uint64_t seed, Index epoch);

  /// Empty at the epoch's end.
  std::optional<Pack> next();
};

}  // namespace sheaf
