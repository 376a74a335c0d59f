#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <vector>

#include "core/log.hpp"
#include "deck/deck.hpp"

namespace sheaf {

inline constexpr std::int32_t no_target = -1;

/// Tokenized documents, in file order, with random access. Safe to read from several threads.
class Corpus {
 public:
  virtual ~Corpus() = default;

  virtual Index documents() const = 0;
  virtual Index length(Index document) const = 0;

  /// Reads `tokens.size()` tokens from `offset` on. `targets[i]` is the label of the token after
  /// `tokens[i]` in its document, or `no_target`; so a document that is read in parts loses no target.
  virtual void read(Index document, Index offset, std::span<std::int32_t> tokens,
                    std::span<std::int32_t> targets) const = 0;
};

/// Opens `deck.data.train` or `deck.data.eval`, given as `sources`; text is tokenized into the cache first.
std::unique_ptr<Corpus> open_corpus(const std::vector<std::filesystem::path>& sources, const Deck& deck,
                                    const Log& log);

/// More documents than any run reads, computed from the seed.
std::unique_ptr<Corpus> synthetic_corpus(const SyntheticKeys& keys, Index vocabulary, std::uint64_t seed);

}  // namespace sheaf
