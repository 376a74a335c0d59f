#pragma once

#include <algorithm>
#include <sheaf/packing.hpp>

#include "kernels/zigzag.hpp"

namespace sheaf {

/// Throws `InputError` unless `low <= value <= high`. By default `high` is the most rows of a pack.
void check_range(const char* name, Index value, Index low, Index high = Index{1} << 24);

void check_rank(int rank, int ranks);
void check_layout(const PackLayout& pack);

/// `given`, or for 0 the default of `packing.max_sequences`.
Index max_documents_of(Index given, Index rows);

/// Calls `use(rank, piece)` for every chunk of every document, also one that holds no token. A rank's come in
/// the order of its rows: one for each document if it is the only rank, and else two.
template <class Use>
void for_each_piece(const PackLayout& pack, int ranks, Use use) {
  CutDocument cut{.ranks = ranks};
  for (Index slot = 0; slot < std::ssize(pack.documents); ++slot) {
    const PackedDocument& document = pack.documents[slot];
    if (ranks == 1) {
      use(0, ShardPiece{slot, 0, document.first_row, document.length});
      continue;
    }
    cut = cut.next(static_cast<int>(document.padded_length));
    cut.find([&](int /*chunk*/, const Cut& chunk) {
      const Index real = std::clamp<Index>(document.length - chunk.offset, 0, chunk.size);
      use(chunk.rank, ShardPiece{slot, real > 0 ? chunk.offset : 0, chunk.first_row, real});
      return false;
    });
  }
}

}  // namespace sheaf
