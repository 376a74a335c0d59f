#pragma once

#include <vector>

#include "core/random.hpp"
#include "data/corpus.hpp"

namespace sheaf {

/// The documents of one epoch, in the order in which they are packed. It keeps no table, so any place is
/// found at once.
///
/// The sources of a mix take turns evenly. Each goes on where the last epoch left it, and has a new order
/// each time that it starts again.
class DocumentOrder {
 public:
  DocumentOrder(const Corpus& corpus, bool shuffle, std::uint64_t seed, Index epoch);

  Index size() const { return size_; }
  Index operator()(Index place) const;

  /// The tokens in all epochs before this one.
  Index earlier_tokens(const Corpus& corpus) const;

  /// For whatever else is drawn anew in each epoch.
  Random random() const { return random_.fork(static_cast<std::uint64_t>(epoch_)); }

 private:
  /// The document that a source gives after `draws` others.
  Index draw(std::size_t source, Index draws) const;

  std::vector<MixedSource> sources_;
  bool shuffle_;
  Random random_;
  Index epoch_;
  Index size_ = 0;
};

}  // namespace sheaf
