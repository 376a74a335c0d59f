#include "train/inputs.hpp"

#include <xxhash.h>

#include <algorithm>

#include "core/error.hpp"

namespace sheaf {
namespace {

void check_same(World& world, std::uint64_t digest, const char* what) {
  const std::vector<std::string> digests = world.gather_text(fmt::format("{:016x}", digest));
  const auto other =
      std::ranges::find_if(digests, [&](const std::string& text) { return text != digests.front(); });
  if (other == digests.end()) return;
  reject_input("rank {} does not have the same {} as rank 0; do all nodes see the same files?",
               other - digests.begin(), what);
}

/// A start must not read a huge corpus, so this takes evenly spread documents up to a bound on the tokens.
std::uint64_t digest_of(const Corpus& corpus) {
  constexpr Index most_documents = 1 << 14;
  constexpr Index most_tokens = 1 << 24;
  const Index step = ceil_div(corpus.documents(), most_documents);
  const Index tokens_each = most_tokens / ceil_div(corpus.documents(), step);
  std::uint64_t digest = corpus.documents();
  std::vector<std::int32_t> values;
  for (Index document = 0; document < corpus.documents(); document += step) {
    const Index count = std::min(corpus.length(document), tokens_each);
    values.resize(2 * count);
    corpus.read(document, 0, std::span(values).first(count), std::span(values).last(count));
    digest = XXH3_64bits_withSeed(values.data(), values.size() * sizeof(std::int32_t),
                                  digest + corpus.length(document));
  }
  return digest;
}

}  // namespace

void check_same_deck(World& world, const Deck& deck) {
  check_same(world, XXH3_64bits(deck.values.data(), deck.values.size()), "deck, overrides and model config");
}

std::unique_ptr<Corpus> open_on_all_ranks(World& world, const std::vector<std::filesystem::path>& sources,
                                          const Deck& deck, const Log& log) {
  if (world.size() == 1) return open_corpus(sources, deck, log);
  std::unique_ptr<Corpus> corpus = world.rank() == 0 ? open_corpus(sources, deck, log) : nullptr;
  world.gather_text({});
  if (!corpus) corpus = open_corpus(sources, deck, log);
  check_same(world, digest_of(*corpus), "data");
  return corpus;
}

std::unique_ptr<Corpus> open_training_data(World& world, const Deck& deck, const Log& log) {
  return deck.data.synthetic ? synthetic_corpus(deck) : open_on_all_ranks(world, deck.data.train, deck, log);
}

}  // namespace sheaf
