#include <catch2/catch_approx.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "data/cache/token_file.hpp"
#include "data/formats/megatron.hpp"
#include "support/bytes_read.hpp"
#include "workspace.hpp"

namespace sheaf::test {
namespace {

constexpr Index documents = Index{1} << 20;

/// Of empty documents, so the index is all zeros after its header.
std::unique_ptr<Corpus> megatron_set(const TempDir& folder) {
  const Index version = 1;
  const Index counts[] = {0, documents + 1};
  std::string index("MMIDIDX\0\0", 9);
  index.append(bytes_of(&version)).append("\x08").append(bytes_of(counts, 2));
  folder.write("set.bin", "");
  return map_megatron(folder.write("set.idx", index.append(counts[1] * sizeof(Index), '\0')), 256);
}

std::unique_ptr<Corpus> cache_entry(const TempDir& folder) {
  RecordBatch batch;
  batch.ends.resize(documents);
  batch.tally.documents = documents;
  const File file = File::to_write(folder / "entry");
  TokenFileWriter writer(file, 256);
  writer.append(batch);
  writer.finish(1);
  CheckBudget budget;
  return open_token_file(file.path(), 1, budget).value().corpus;
}

/// Besides page faults, which do not count.
double bytes_for_lookups(const Corpus& corpus, Index lookups) {
  const double before = bytes_read();
  for (Index i = 0; i < lookups; ++i) REQUIRE(corpus.length(i * 7919 % documents) == 0);
  return bytes_read() - before;
}

Catch::Approx about(Index bytes) { return Catch::Approx(bytes).margin(4096); }

}  // namespace

TEST_CASE("an index is read through once, and only when it has had many lookups") {
  const TempDir folder;
  const auto corpus = GENERATE(&megatron_set, &cache_entry)(folder);
  CHECK(bytes_for_lookups(*corpus, 10) == about(0));
  CHECK(bytes_for_lookups(*corpus, 100) == about(documents * sizeof(Index)));
  CHECK(bytes_for_lookups(*corpus, 100) == about(0));
}

TEST_CASE("a cache entry that is removed while it is open still gives its lengths") {
  const TempDir folder;
  const auto corpus = cache_entry(folder);
  std::filesystem::remove(folder / "entry");
  CHECK(bytes_for_lookups(*corpus, 100) == about(0));
}

}  // namespace sheaf::test
