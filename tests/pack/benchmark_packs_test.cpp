#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <fstream>
#include <iterator>
#include <sstream>

#include "deck/deck.hpp"
#include "pack/pack_stream.hpp"
#include "support/paths.hpp"

namespace sheaf::test {
namespace {

TEST_CASE("the PyTorch peer's pack lengths are those that the packer gives") {
  const std::string name = GENERATE("proxy", "slice", "long", "small");
  INFO("to write them again: build/host/bin/packing inputs/" << name << ".yaml --lengths > perf/packs/"
                                                             << name << ".txt");
  const Deck deck = load_deck(source_dir() / "inputs" / (name + ".yaml"), {});
  const auto corpus =
      synthetic_corpus(deck.data.synthetic.value_or(SyntheticKeys{}), deck.model.vocabulary, deck.train.seed);
  PackStream stream(*corpus, deck.packing, deck.data.shuffle, deck.train.seed, 0);

  std::ifstream file(source_dir() / "perf" / "packs" / (name + ".txt"));
  Index packs = 0;
  for (std::string line; std::getline(file, line); ++packs) {
    std::istringstream words(line);
    const std::vector<Index> listed(std::istream_iterator<Index>(words), {});
    const Pack pack = stream.next().value_or(Pack{});
    std::vector<Index> lengths(pack.segments.size());
    std::ranges::transform(pack.segments, lengths.begin(), &Segment::length);
    REQUIRE(listed == lengths);
  }
  CHECK(packs == 20 * deck.train.packs_per_step);
}

}  // namespace
}  // namespace sheaf::test
