// Times `open_corpus` from an empty cache and from a full one, and then reading in random order.
// perf/tokenize_peer.py times Hugging Face `tokenizers` on the same JSONL file.

#include <fmt/core.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <chrono>
#include <ctime>

#include "core/random.hpp"
#include "data/corpus.hpp"

namespace {

using sheaf::Index;

template <class Action>
void timed(std::string_view name, const Action& action) {
  const auto start = std::chrono::steady_clock::now();
  const std::clock_t cpu_start = std::clock();
  action();
  const std::chrono::duration<double> wall = std::chrono::steady_clock::now() - start;
  fmt::print("{:<24} {:8.3f} s wall {:8.3f} s CPU\n", name, wall.count(),
             static_cast<double>(std::clock() - cpu_start) / CLOCKS_PER_SEC);
}

void read_at_random(const sheaf::Corpus& corpus, Index reads) {
  const sheaf::Random random(0);
  std::vector<std::int32_t> tokens(4096);
  std::vector<std::int32_t> targets(tokens.size());
  for (Index i = 0; i < reads; ++i) {
    const auto document = static_cast<Index>(random.bits(i) % corpus.documents());
    const Index count = std::min(corpus.length(document), std::ssize(tokens));
    corpus.read(document, 0, std::span(tokens).first(count), std::span(targets).first(count));
  }
}

}  // namespace

int main(int argc, char** argv) try {
  sheaf::Deck deck;
  deck.model.vocabulary = 1 << 18;
  std::vector<std::string> data;
  std::string tokenizer;
  CLI::App app("Times tokenizing, a warm start and reading");
  app.add_option("data", data, "Files, folders or globs")->required();
  app.add_option("--tokenizer", tokenizer, "A tokenizer.json; by default, bytes");
  CLI11_PARSE(app, argc, argv);

  deck.data.tokenizer = tokenizer;
  deck.data.cache = std::filesystem::temp_directory_path() / fmt::format("sheaf-tokenize-{}", ::getpid());
  const std::vector<std::filesystem::path> sources(data.begin(), data.end());
  std::unique_ptr<sheaf::Corpus> corpus;
  timed("cold start",
        [&] { open_corpus(sources, deck, [](std::string_view line) { fmt::print("{}\n", line); }); });
  timed("warm start", [&] { corpus = open_corpus(sources, deck, {}); });
  timed("100,000 random reads", [&] { read_at_random(*corpus, 100'000); });
  std::filesystem::remove_all(deck.data.cache);
  return 0;
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  std::fputc('\n', stderr);
  return 1;
}
