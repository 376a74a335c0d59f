#include <limits>
#include <sheaf/packing.hpp>

#include "api/layout.hpp"
#include "core/error.hpp"
#include "pack/pack_stream.hpp"

namespace sheaf {
inline namespace api {
namespace {

/// Packing reads no tokens.
class Lengths final : public Corpus {
 public:
  explicit Lengths(const std::vector<Index>& lengths) : lengths_(lengths) {}

  Index documents() const override { return std::ssize(lengths_); }
  Index length(Index document) const override { return lengths_[document]; }

  void read(Index /*document*/, Index /*offset*/, std::span<std::int32_t> /*tokens*/,
            std::span<std::int32_t> /*targets*/) const override {
    fail("a list of lengths has no tokens");
  }

 private:
  const std::vector<Index>& lengths_;
};

PackingKeys keys_of(const PackOptions& options) {
  const Index budget = options.token_budget;
  check_range("token_budget", budget, 1);
  check_range("alignment", options.alignment, 1);
  if (budget % options.alignment != 0)
    reject_input("the alignment, {}, does not divide token_budget, {}", options.alignment, budget);
  return {
      .policy = options.policy == PackPolicy::greedy ? PackingPolicy::greedy : PackingPolicy::best_fit,
      .token_budget = budget,
      .max_sequences = std::min(max_documents_of(options.max_documents, budget), budget / options.alignment),
      .alignment = options.alignment};
}

void check_offsets(const char* name, const std::vector<std::int32_t>& offsets) {
  if (offsets.empty() || offsets.front() != 0)
    reject_input("{} must start with 0, and have one more entry for each document", name);
  if (const auto drop = std::ranges::is_sorted_until(offsets); drop != offsets.end()) {
    reject_input("{} falls from {} to {} at entry {}; it must hold running sums of lengths", name, drop[-1],
                 *drop, drop - offsets.begin());
  }
}

}  // namespace

std::vector<PackLayout> pack_documents(const std::vector<Index>& lengths, const PackOptions& options) {
  const PackingKeys keys = keys_of(options);
  for (const Index length : lengths)
    check_range("a document's length", length, 0, std::numeric_limits<std::int32_t>::max());

  const Lengths corpus(lengths);
  PackStream stream(corpus, keys, /*shuffle=*/false, /*seed=*/0, /*epoch=*/0);
  std::vector<PackLayout> layouts;
  while (const std::optional<Pack> pack = stream.next()) {
    PackLayout& layout = layouts.emplace_back(PackLayout{.rows = keys.token_budget});
    Index row = 0;
    for (const Segment& segment : pack->segments) {
      const Index padded = round_up(segment.length, keys.alignment);
      layout.documents.push_back({segment.document, segment.offset, row, segment.length, padded});
      row += padded;
    }
  }
  return layouts;
}

PackLayout from_cu_seqlens(const std::vector<std::int32_t>& cu_seqlens,
                           const std::vector<std::int32_t>& cu_seqlens_padded, Index rows) {
  const std::vector<std::int32_t>& padded = cu_seqlens_padded.empty() ? cu_seqlens : cu_seqlens_padded;
  check_offsets("cu_seqlens", cu_seqlens);
  check_offsets("cu_seqlens_padded", padded);
  if (padded.size() != cu_seqlens.size()) {
    reject_input("cu_seqlens has {} entries, but cu_seqlens_padded has {}", cu_seqlens.size(), padded.size());
  }
  PackLayout pack{.rows = rows == 0 ? padded.back() : rows};
  for (Index i = 0; i + 1 < std::ssize(padded); ++i)
    pack.documents.push_back({i, 0, padded[i], cu_seqlens[i + 1] - cu_seqlens[i], padded[i + 1] - padded[i]});
  check_layout(pack);
  return pack;
}

ShardLayout shard_of(const PackLayout& pack, int rank, int ranks) {
  check_rank(rank, ranks);
  check_layout(pack);
  ShardLayout shard{.rows = ceil_div(pack.rows, ranks)};
  for_each_piece(pack, ranks, [&](int holder, const ShardPiece& piece) {
    if (holder == rank && piece.length > 0) shard.pieces.push_back(piece);
  });
  return shard;
}

}  // namespace api
}  // namespace sheaf
