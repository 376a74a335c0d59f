#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <random>
#include <sheaf/packing.hpp>

#include "core/scalar.hpp"

namespace sheaf::test {
namespace {

using Catch::Matchers::ContainsSubstring;
using Numbers = std::vector<Index>;

std::vector<Numbers> documents_of(const std::vector<PackLayout>& packs) {
  std::vector<Numbers> all;
  for (const PackLayout& pack : packs) {
    Numbers& numbers = all.emplace_back();
    for (const PackedDocument& document : pack.documents) numbers.push_back(document.document);
  }
  return all;
}

/// The pack's row for each of the shard's; -1 for padding.
Numbers rows_of(const PackLayout& pack, int rank, int ranks) {
  const ShardLayout shard = shard_of(pack, rank, ranks);
  Numbers rows(shard.rows, -1);
  for (const ShardPiece& piece : shard.pieces) {
    for (Index i = 0; i < piece.length; ++i)
      rows.at(piece.first_row + i) = pack.documents.at(piece.document).first_row + piece.offset + i;
  }
  return rows;
}

TEST_CASE("greedy packs keep the order, and best-fit packs fill the gaps") {
  const Numbers lengths{6, 7, 4, 3};
  CHECK(documents_of(pack_documents(lengths, {.token_budget = 10, .policy = PackPolicy::greedy})) ==
        std::vector<Numbers>{{0}, {1}, {2, 3}});
  std::vector<Numbers> best = documents_of(pack_documents(lengths, {.token_budget = 10}));
  std::ranges::sort(best);
  CHECK(best == std::vector<Numbers>{{0, 2}, {1, 3}});
  CHECK(pack_documents(lengths, {.token_budget = 100, .max_documents = 1}).size() == 4);
  CHECK(pack_documents({}, {.token_budget = 10}).empty());
}

TEST_CASE("packing pads to the alignment, splits long documents and leaves out empty ones") {
  CHECK(pack_documents({19, 0, 5}, {.token_budget = 16, .policy = PackPolicy::greedy, .alignment = 4}) ==
        std::vector<PackLayout>{{16, {{0, 0, 0, 16, 16}}}, {16, {{0, 16, 0, 3, 4}, {2, 0, 4, 5, 8}}}});
}

TEST_CASE("every token lands in one row of one shard") {
  const PackPolicy policy = GENERATE(PackPolicy::best_fit, PackPolicy::greedy);
  const Index alignment = GENERATE(1, 4);
  const int ranks = GENERATE(1, 2, 3, 8);
  std::mt19937 random(ranks);
  Numbers lengths(50);
  for (Index& length : lengths) length = static_cast<Index>(random() % 150);

  Numbers tokens(lengths.size());
  for (const PackLayout& pack : pack_documents(lengths, {100, policy, alignment})) {
    Numbers uses(pack.rows);
    for (const PackedDocument& document : pack.documents) {
      tokens[document.document] += document.length;
      std::fill_n(uses.begin() + document.first_row, document.length, 1);
    }
    for (int rank = 0; rank < ranks; ++rank) {
      for (const Index row : rows_of(pack, rank, ranks)) {
        if (row >= 0) --uses[row];
      }
    }
    CHECK(uses == Numbers(pack.rows));
  }
  CHECK(tokens == lengths);
}

TEST_CASE("the ranks hold 9 and 12 of 21 tokens that are padded to 24") {
  const PackLayout pack = from_cu_seqlens({0, 21}, {0, 24});
  CHECK(rows_of(pack, 0, 2) == Numbers{0, 1, 2, 3, 4, 5, 18, 19, 20, -1, -1, -1});
  CHECK(rows_of(pack, 1, 2) == Numbers{6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17});
}

TEST_CASE("Megatron's offsets give its rows, whatever the padding of each document") {
  const PackLayout pack = from_cu_seqlens({0, 3, 3, 8}, {0, 4, 4, 20});
  CHECK(pack == PackLayout{20, {{0, 0, 0, 3, 4}, {1, 0, 4, 0, 0}, {2, 0, 4, 5, 16}}});
  CHECK(rows_of(pack, 0, 2) == Numbers{0, -1, 4, 5, 6, 7, -1, -1, -1, -1});
  CHECK(rows_of(pack, 1, 2) == Numbers{1, 2, 8, -1, -1, -1, -1, -1, -1, -1});
  CHECK(from_cu_seqlens({0, 3, 7}, {}, 8) == PackLayout{8, {{0, 0, 0, 3, 3}, {1, 0, 3, 4, 4}}});
}

TEST_CASE("wrong lengths and offsets are refused with their cause") {
  CHECK_THROWS_AS(pack_documents({1}, {}), InputError);
  CHECK_THROWS_WITH(pack_documents({-1}, {8}), ContainsSubstring("length must be from 0"));
  CHECK_THROWS_WITH(pack_documents({1}, {.token_budget = 8, .alignment = 3}),
                    ContainsSubstring("3, does not divide token_budget"));
  CHECK_THROWS_WITH(from_cu_seqlens({3, 7}), ContainsSubstring("must start with 0"));
  CHECK_THROWS_WITH(from_cu_seqlens({0, 5, 3}), ContainsSubstring("falls from 5 to 3 at entry 2"));
  CHECK_THROWS_WITH(from_cu_seqlens({0, 5}, {0, 8, 8}), ContainsSubstring("2 entries"));
  CHECK_THROWS_WITH(from_cu_seqlens({0, 24}, {0, 21}), ContainsSubstring("24 tokens, which do not fit"));
  CHECK_THROWS_WITH(from_cu_seqlens({0, 5}, {0, 8}, 6), ContainsSubstring("has only 6"));
  CHECK_THROWS_WITH(shard_of({8, {{0, 0, 2, 3, 3}}}, 0, 1), ContainsSubstring("starts at row 2"));
  CHECK_THROWS_WITH(shard_of({8, {}}, 2, 2), ContainsSubstring("rank must be from 0 to 1"));
}

}  // namespace
}  // namespace sheaf::test
