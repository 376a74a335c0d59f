#pragma once

#include <optional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "pack/pack_stream.hpp"

namespace sheaf::test {

/// Documents of given lengths, whose tokens count up from `first_token` through the whole corpus.
class ListedCorpus final : public Corpus {
 public:
  explicit ListedCorpus(const std::vector<Index>& lengths, Index first_token = 1) : starts_{first_token} {
    for (const Index length : lengths) starts_.push_back(starts_.back() + length);
  }

  Index documents() const override { return std::ssize(starts_) - 1; }
  Index length(Index document) const override { return starts_.at(document + 1) - starts_.at(document); }

  void read(Index document, Index offset, std::span<std::int32_t> tokens,
            std::span<std::int32_t> targets) const override {
    if (offset + std::ssize(tokens) > length(document)) throw std::out_of_range("read past a document's end");
    for (Index i = 0; i < std::ssize(tokens); ++i) {
      tokens[i] = static_cast<std::int32_t>(starts_[document] + offset + i);
      targets[i] = offset + i + 1 < length(document) ? tokens[i] + 1 : no_target;
    }
  }

 private:
  std::vector<Index> starts_;
};

/// The stream's next packs, up to `limit`.
inline std::vector<Pack> take(PackStream stream, std::size_t limit = -1) {
  std::vector<Pack> packs;
  while (packs.size() < limit) {
    std::optional<Pack> pack = stream.next();
    if (!pack) break;
    packs.push_back(std::move(*pack));
  }
  return packs;
}

}  // namespace sheaf::test
