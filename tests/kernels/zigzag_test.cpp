#include "kernels/zigzag.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators_range.hpp>

#include "core/random.hpp"
#include "support/rig.hpp"

namespace sheaf::test {
namespace {

using Rows = std::vector<std::int32_t>;

/// For each rank, the row of the whole pack that each of its rows holds, or -1.
std::vector<Rows> cut(const std::vector<Index>& lengths, Index ranks, Index alignment) {
  std::vector<Piece> pieces = pieces_of(lengths);
  Index rows = 0;
  for (Piece& piece : pieces) {
    piece.first_row = static_cast<std::int32_t>(rows);
    rows += round_up(piece.length, alignment);
  }
  std::vector<Rows> held;
  for (Index rank = 0; rank < ranks; ++rank) {
    Rig rig;
    Arena arena(rig.poisoned(1 << 18));
    const Zigzag zigzag =
        lay_out_zigzag(arena, rig.table(pieces, rows), ceil_div(rows, ranks), rank, ranks, alignment);
    cut_zigzag(device(), zigzag);
    const Rows& own = held.emplace_back(device().download(zigzag.own_origin(), zigzag.own.rows));
    // The rank's own table says the same as the map.
    const std::vector<Piece> own_pieces = device().download(zigzag.own.pieces, zigzag.own.slots);
    const Rows piece_of_row = device().download(zigzag.own.piece_of_row, zigzag.own.rows);
    Rows by_table = device().download(zigzag.own.position, zigzag.own.rows);
    for (std::size_t row = 0; row < own.size(); ++row) {
      if (piece_of_row[row] >= 0) by_table[row] += pieces[own_pieces[piece_of_row[row]].document].first_row;
    }
    CHECK(by_table == own);
  }
  return held;
}

std::vector<Index> real_rows(const std::vector<Rows>& held) {
  std::vector<Index> counts;
  for (const Rows& rows : held) counts.push_back(std::ssize(rows) - std::ranges::count(rows, -1));
  return counts;
}

TEST_CASE("tail padding gives each context rank its true number of rows") {
  CHECK(cut({13}, 2, 16) == std::vector<Rows>{{0, 1, 2, 3, 12, -1, -1, -1}, {4, 5, 6, 7, 8, 9, 10, 11}});
  CHECK(real_rows(cut({21}, 2, 24)) == std::vector<Index>{9, 12});
  CHECK(real_rows(cut({698}, 4, 8)) == std::vector<Index>{170, 176, 176, 176});
  CHECK(real_rows(cut({3}, 4, 16)) == std::vector<Index>{2, 1, 0, 0});
}

TEST_CASE("odd rows are dealt round the ranks, from one document to the next") {
  CHECK(cut({1, 1, 0, 5}, 2, 1) == std::vector<Rows>{{0, 2, 3, 6}, {1, 4, 5, -1}});
}

TEST_CASE("every real row has exactly one place, in ⌈rows / ranks⌉ rows a rank") {
  const Random random = Random(1).fork(GENERATE(range(0, 30)));
  const auto ranks = static_cast<Index>(2 + random.bits(0) % 7);
  const auto alignment = static_cast<Index>(1 + random.bits(1) % 5);
  std::vector<Index> lengths{1};
  Rows expected{0};
  for (Index row = alignment; lengths.size() < 40; row += round_up(lengths.back(), alignment)) {
    lengths.push_back(
        static_cast<Index>(random.bits(lengths.size() + 1) % (lengths.size() % 2 == 0 ? 5 : 90)));
    for (Index i = 0; i < lengths.back(); ++i) expected.push_back(static_cast<std::int32_t>(row + i));
  }
  Rows all;
  for (const Rows& rows : cut(lengths, ranks, alignment))
    std::ranges::remove_copy(rows, std::back_inserter(all), -1);
  std::ranges::sort(all);
  CHECK(all == expected);
}

}  // namespace
}  // namespace sheaf::test
