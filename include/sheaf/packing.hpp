#pragma once

#include <cstdint>
#include <sheaf/error.hpp>
#include <vector>

// Where documents lie in the rows of a pack, and in those of its context-parallel shards. All of this runs on
// the host and needs no Kokkos. Wrong arguments throw `InputError`.

namespace sheaf {
inline namespace api {

/// A document in a pack, or a part of one that is longer than a pack. Attention stays within it.
struct PackedDocument {
  std::int64_t document = 0;  ///< its index in the caller's list
  std::int64_t offset = 0;    ///< of its first token in that document
  std::int64_t first_row = 0;
  std::int64_t length = 0;         ///< real tokens
  std::int64_t padded_length = 0;  ///< rows until the next document

  bool operator==(const PackedDocument&) const = default;
};

/// The documents of one buffer, in row order from row 0. The rows that hold no token are its padding.
struct PackLayout {
  std::int64_t rows = 0;
  std::vector<PackedDocument> documents;

  bool operator==(const PackLayout&) const = default;
};

enum class PackPolicy : std::uint8_t { best_fit, greedy };

/// The deck's `packing` keys.
struct PackOptions {
  std::int64_t token_budget = 0;  ///< rows in a pack
  PackPolicy policy = PackPolicy::best_fit;
  std::int64_t alignment = 1;      ///< each document is padded to a multiple of this
  std::int64_t max_documents = 0;  ///< in a pack; 0 for the larger of 64 and a sixteenth of the rows
};

/// The packs that a deck without `data.shuffle` makes of documents with these lengths. A document longer than
/// the budget is split, and an empty one is left out.
std::vector<PackLayout> pack_documents(const std::vector<std::int64_t>& lengths, const PackOptions& options);

/// From Megatron's offsets: the running sums of the real lengths, and of the padded ones if those differ.
/// `rows` is that of the buffer, if it goes on after the last offset.
PackLayout from_cu_seqlens(const std::vector<std::int32_t>& cu_seqlens,
                           const std::vector<std::int32_t>& cu_seqlens_padded = {}, std::int64_t rows = 0);

/// Consecutive tokens of one document that a context rank holds.
struct ShardPiece {
  std::int64_t document = 0;   ///< its index in `PackLayout::documents`
  std::int64_t offset = 0;     ///< of the first token in that entry
  std::int64_t first_row = 0;  ///< in the shard
  std::int64_t length = 0;     ///< real tokens, at least one

  bool operator==(const ShardPiece&) const = default;
};

struct ShardLayout {
  std::int64_t rows = 0;  ///< ⌈the pack's rows / ranks⌉, on every rank
  std::vector<ShardPiece> pieces;
};

/// Zigzag: each padded document is cut into 2 × ranks chunks, and rank r holds chunks r and 2 × ranks − 1 −
/// r. Where the padded lengths are multiples of 2 × ranks, these are Megatron's rows.
ShardLayout shard_of(const PackLayout& pack, int rank, int ranks);

}  // namespace api
}  // namespace sheaf
