// What a start reads, and what it keeps of the job before.

#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "checkpoint/manifest.hpp"
#include "checkpoint/provenance.hpp"
#include "cli/runs.hpp"
#include "io/file_digest.hpp"
#include "support/bytes_read.hpp"

namespace sheaf::test {
namespace {

namespace fs = std::filesystem;
using Catch::Matchers::ContainsSubstring;

/// 73 MB in fp32, with matrices of several buffers each and rows that are padded.
constexpr const char* wide_deck = R"(
model: {model_type: llama, vocab_size: 30011, hidden_size: 292, num_hidden_layers: 1, num_attention_heads: 2,
        intermediate_size: 602, tie_word_embeddings: false}
data: {train: train.jsonl}
packing: {token_budget: 16}
precision: fp32
optimizer: {lr: 1.0e-3}
train: {steps: 2, packs_per_step: 4}
)";

double bytes_below(const fs::path& folder) {
  double bytes = 0;
  for (const auto& entry : fs::recursive_directory_iterator(folder))
    bytes += entry.is_regular_file() ? static_cast<double>(entry.file_size()) : 0;
  return bytes;
}

TEST_CASE("the ranks together read a checkpoint once to check it and once to load it, and a folder once") {
  const Trainer user;
  user.write("deck.yaml", wide_deck);
  const auto read_by = [&](const std::string& dir, const std::string& keys) {
    const double before = bytes_read();
    user.complete(dir, keys, 4);
    return bytes_read() - before;
  };
  const double program = read_by("run", "train.stop_after=1");
  const double saved = bytes_below(user / "run/checkpoints");
  const double resumed = (read_by("run", "") - program) / saved;
  CHECK((resumed > 1.9 && resumed < 2.1));

  user.succeed("export run base");
  std::string deck = wide_deck;
  user.write("deck.yaml", "model: {from: base}\n" + deck.substr(deck.find("data:")));
  const double stored = bytes_below(user / "base");
  CHECK((read_by("all", "") - program) / stored == Catch::Approx(1).margin(0.1));
  // The digest reads the MiB around each end of a read again.
  CHECK((read_by("tuned", "lora.rank=2") - program) / stored < 1.5);
  user.complete("alone", "lora.rank=2");
  check_same_steps(user.metrics("tuned"), user.metrics("alone"));

  const std::uint64_t whole = digest_of_file(user / "base/model.safetensors", {});
  for (const std::string run : {"tuned", "alone"}) {
    CHECK(read_manifest(user / (run + "/checkpoints/step-00000002")).origin.fixed.at(base_key) ==
          fmt::format("digest {:016x}", checksum_of(bytes_of(&whole))));
  }
}

TEST_CASE("a resume on the same layout keeps the sizes that the run chose") {
  const Trainer user;
  CHECK_THAT(user.complete("out", "train.stop_after=1"),
             ContainsSubstring("4 in a pass") && !ContainsSubstring("recompute:"));
  // As a smaller device would have chosen.
  const fs::path checkpoint = user / "out/checkpoints/step-00000001";
  Manifest manifest = read_manifest(checkpoint);
  CHECK(std::exchange(manifest.origin.choices.at("packs_per_pass"), 1) == 4);
  manifest.origin.choices.at("recomputed_blocks") = 3;
  write_manifest(checkpoint, manifest);
  for (const char* keys :
       {"train.stop_after=2", "train.stop_after=3 optimizer.lr=1e-3 parallel.timeout=99"}) {
    CHECK_THAT(user.complete("out", keys),
               ContainsSubstring("1 in a pass") && ContainsSubstring("recompute: 3 of 4"));
  }
  const auto [keys, ranks] = GENERATE(table<std::string, int>({{"train.packs_per_pass=2", 1}, {"", 2}}));
  CHECK_THAT(user.complete("out", keys + " train.stop_after=4", ranks),
             ContainsSubstring("2 in a pass") && !ContainsSubstring("recompute:"));
}

}  // namespace
}  // namespace sheaf::test
