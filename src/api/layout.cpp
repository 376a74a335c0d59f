#include "api/layout.hpp"

#include "core/error.hpp"
#include "deck/deck_keys.hpp"

namespace sheaf {

void check_range(const char* name, Index value, Index low, Index high) {
  if (value < low || value > high)
    reject_input("{} must be from {} to {}, but is {}", name, low, high, value);
}

void check_rank(int rank, int ranks) {
  check_range("the number of context ranks", ranks, 1, 1 << 16);
  check_range("the context rank", rank, 0, ranks - 1);
}

void check_layout(const PackLayout& pack) {
  check_range("a pack's number of rows", pack.rows, 1);
  Index row = 0;
  for (Index slot = 0; slot < std::ssize(pack.documents); ++slot) {
    const PackedDocument& document = pack.documents[slot];
    if (document.first_row != row) {
      reject_input(
          "document {} of the pack starts at row {}, but those before it end at row {}; count a gap in the "
          "padded_length of the document before it",
          slot, document.first_row, row);
    }
    if (document.length < 0 || document.length > document.padded_length) {
      reject_input("document {} of the pack has {} tokens, which do not fit its padded length of {}", slot,
                   document.length, document.padded_length);
    }
    if (document.padded_length > pack.rows - row) {
      reject_input("document {} of the pack takes {} rows from row {} on, but the pack has only {}", slot,
                   document.padded_length, row, pack.rows);
    }
    row += document.padded_length;
  }
}

Index max_documents_of(Index given, Index rows) {
  check_range("max_documents", given, 0);
  return given > 0 ? given : default_max_sequences(rows);
}

}  // namespace sheaf
