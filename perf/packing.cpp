// Times the packer on a deck's synthetic lengths, and reports how full and how alike the packs are.
// With --lengths it prints the run's packs instead, as perf/packs holds them for the PyTorch peer.

#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <cmath>
#include <ctime>

#include "core/error.hpp"
#include "deck/deck.hpp"
#include "pack/pack_stream.hpp"

namespace sheaf {
namespace {

struct Spread {
  double count = 0;
  double sum = 0;
  double squares = 0;

  void add(double value) {
    count += 1;
    sum += value;
    squares += value * value;
  }

  /// The standard deviation over the mean.
  double relative() const { return std::sqrt(std::max(0.0, count * squares / (sum * sum) - 1)); }
};

std::unique_ptr<Corpus> corpus_of(const Deck& deck) {
  if (!deck.data.synthetic) reject_input("the deck needs data.synthetic");
  return synthetic_corpus(*deck.data.synthetic, deck.model.vocabulary, deck.train.seed);
}

void print_lengths(const Deck& deck) {
  if (!deck.train.steps) reject_input("the deck needs train.steps");
  const auto corpus = corpus_of(deck);
  PackStream stream(*corpus, deck.packing, deck.data.shuffle, deck.train.seed, 0);
  for (Index left = *deck.train.steps * deck.train.packs_per_step; left > 0; --left) {
    const std::optional<Pack> pack = stream.next();
    if (!pack) break;
    std::vector<Index> lengths;
    for (const Segment& segment : pack->segments) lengths.push_back(segment.length);
    fmt::print("{}\n", fmt::join(lengths, " "));
  }
}

void measure(const Deck& deck, Index documents) {
  const auto corpus = corpus_of(deck);
  const auto start = std::chrono::steady_clock::now();
  const std::clock_t cpu_start = std::clock();

  PackStream stream(*corpus, deck.packing, deck.data.shuffle, deck.train.seed, 0);
  Spread segments;
  Spread attention;
  double tokens = 0;
  while (segments.sum < static_cast<double>(documents)) {
    const std::optional<Pack> pack = stream.next();
    if (!pack) break;
    double squares = 0;
    for (const Segment& segment : pack->segments) {
      tokens += static_cast<double>(segment.length);
      squares += static_cast<double>(segment.length * segment.length);
    }
    segments.add(static_cast<double>(pack->segments.size()));
    attention.add(squares);
  }

  const std::chrono::duration<double> wall = std::chrono::steady_clock::now() - start;
  fmt::print("{} documents in {} packs: {:.2f} s, {:.2f} s of CPU time\n", segments.sum, segments.count,
             wall.count(), static_cast<double>(std::clock() - cpu_start) / CLOCKS_PER_SEC);
  fmt::print("fill {:.2f}%; between packs the documents vary by {:.0f}% and the attention work by {:.0f}%\n",
             100 * tokens / segments.count / static_cast<double>(deck.packing.token_budget),
             100 * segments.relative(), 100 * attention.relative());
}

}  // namespace
}  // namespace sheaf

int main(int argc, char** argv) try {
  std::string deck;
  std::vector<std::string> overrides;
  sheaf::Index documents = 10'000'000;
  CLI::App app("Time the packer on a deck's synthetic lengths");
  app.add_option("deck", deck)->required();
  app.add_option("overrides", overrides, "dotted.key=value");
  app.add_option("--documents", documents)->check(CLI::PositiveNumber)->capture_default_str();
  bool lengths = false;
  app.add_flag("--lengths", lengths, "Print the documents' lengths, a line for each pack of the run");
  CLI11_PARSE(app, argc, argv);
  const sheaf::Deck loaded = sheaf::load_deck(deck, overrides);
  lengths ? sheaf::print_lengths(loaded) : sheaf::measure(loaded, documents);
  return 0;
} catch (const std::exception& error) {
  static_cast<void>(std::fprintf(stderr, "%s\n", error.what()));
  return 1;
}
