#pragma once

#include "kernels/team.hpp"

// The tiled attention's part of a `KeyIndex`.

namespace sheaf {

/// The blocks that each query sees, in rising order. A query with no more finished blocks than picks sees
/// them all, and has no list.
struct PickedBlocks {
  KeyIndex index;
  View2<std::int32_t> lists;  ///< [query rows, picks]

  SHEAF_INLINE Index finished(Index position) const { return (position + 1) / index.block; }

  /// Writes -∞ for the keys, from `first_key` of the document on, that consecutive queries do not see, and
  /// 0 for the others. Returns false instead if they see all.
  SHEAF_INLINE bool write_mask(const TileTeam& team, Index first_row, Index first_position, Index first_key,
                               const Tile& mask) const {
    if (finished(first_position + rows_of(mask) - 1) <= index.picks) return false;
    const auto has_list = [&](Index r) { return finished(first_position + r) > index.picks; };
    team.each_row(rows_of(mask), [&](Index r) {
      const auto tail =
          static_cast<int>((has_list(r) ? finished(first_position + r) * index.block : 0) - first_key);
      team.across(cols_of(mask), [&](int c) { mask(r, c) = c < tail ? -INFINITY : 0.0F; });
    });
    team.each(rows_of(mask), [&](Index r) {
      if (has_list(r)) show(first_row + r, first_key, segment(mask, r, 0, cols_of(mask)));
    });
    return true;
  }

 private:
  SHEAF_INLINE void show(Index row, Index first_key, const Row& mask) const {
    const auto start = [&](Index pick) { return lists(row, pick) * index.block - first_key; };
    Index low = 0;
    for (Index high = index.picks; low < high;) {
      const Index middle = (low + high) / 2;
      start(middle) + index.block <= 0 ? low = middle + 1 : high = middle;
    }
    for (Index pick = low; pick < index.picks && start(pick) < rows_of(mask); ++pick) {
      const Index end = Kokkos::min(start(pick) + index.block, rows_of(mask));
      for (Index c = Kokkos::max(start(pick), Index{0}); c < end; ++c) mask(c) = 0.0F;
    }
  }
};

/// Writes the lists. A task is a chunk of queries.
struct PickBlocks {
  static constexpr Index blocks_in_product = 256;

  struct Tiles {
    Tile scores;
    Tile products;

    SHEAF_INLINE Tiles(TileArena& arena, const AttentionShape& shape)
        : scores(arena.tile(chunk_rows, shape.longest / shape.index.block)),
          products(arena.tile(chunk_rows, blocks_in_product)) {}
  };

  AttentionShape shape;
  Matrix queries;
  Matrix keys;
  TableView query_table;
  TableView key_table;
  PickedBlocks picked;

  KOKKOS_FUNCTION void operator()(const TileTeam& team, Index task) const {
    const KeyIndex& index = shape.index;
    const Chunk chunk = query_table.chunks(task);
    if (chunk.length == 0) return;
    const Index position = query_table.position(chunk.first_row);
    const Index blocks = picked.finished(position + chunk.length - 1);
    if (blocks <= index.picks) return;
    TileArena arena = team.tiles();
    const Tiles tiles(arena, shape);
    const Piece document = key_table.pieces(query_table.pieces(chunk.piece).document);

    for (Index first = 0; first < blocks; first += blocks_in_product) {
      const Index count = Kokkos::min(blocks - first, Index{blocks_in_product});
      const Tile scores = block(tiles.scores, 0, chunk.length, first, count);
      const Tile products = block(tiles.products, 0, chunk.length, 0, count);
      team.clear(scores);
      for (Index head = 0; head < index.heads; ++head) {
        team.multiply(products,
                      block(queries, chunk.first_row, chunk.length, head * index.head_size, index.head_size),
                      transposed(row_block(keys, index.first_block(document.first_row) + first, count)));
        // A NaN counts as zero, so that every list is still full.
        team.update(chunk.length, count, [&](Offset r, Offset c, auto put) {
          put(scores(r, c), scores(r, c) + (products(r, c) > 0 ? products(r, c) : 0.0F));
        });
      }
    }
    team.each_row(chunk.length, [&](Index r) {
      const Index own = picked.finished(position + r);
      if (own > index.picks) pick(team, chunk.first_row + r, segment(tiles.scores, r, 0, own));
    });
  }

  /// Finds the lowest score that is picked bit by bit, since floats from zero up are ordered as their bits.
  KOKKOS_FUNCTION void pick(const TileTeam& team, Index row, const Row& scores) const {
    const auto at_least = [&](std::int32_t bits) {
      return static_cast<Index>(team.sum(
          rows_of(scores), [&](Index c) { return bits_as<std::int32_t>(scores(c)) >= bits ? 1.0F : 0.0F; }));
    };
    std::int32_t lowest = 0;
    for (std::int32_t bit = 1 << 30; bit > 0; bit /= 2)
      lowest += at_least(lowest + bit) >= shape.index.picks ? bit : 0;
    const Index above = at_least(lowest + 1);
    team.once([&] {
      Index ties = shape.index.picks - above;
      for (Index c = 0, count = 0; count < shape.index.picks; ++c) {
        const auto bits = bits_as<std::int32_t>(scores(c));
        if (bits > lowest || (bits == lowest && ties-- > 0))
          picked.lists(row, count++) = static_cast<std::int32_t>(c);
      }
    });
  }
};

}  // namespace sheaf
