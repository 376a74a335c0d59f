#pragma once

#include "kernels/math.hpp"
#include "kernels/picked_blocks.hpp"

// FlashAttention-2 (Dao, arXiv:2307.08691): a block of queries meets a block of keys at a time, under an
// online softmax.

namespace sheaf::attention {

inline constexpr int query_block = TileTeam::block_rows;
inline constexpr int key_block = TileTeam::block_cols;
/// The weights of so many blocks wait for one product, which then reads and writes its sums less often.
inline constexpr int blocks_at_once = exec_is_host ? 1 : 4;
/// On a host, a task takes all keys of a document, and so completes the queries' gradients too. A GPU needs
/// more tasks than that gives, and pays for them by computing the weights twice.
inline constexpr bool keys_take_all = exec_is_host;

struct Tiles {
  Matrix weights;  ///< blocks, one below the other
  Matrix score_grads;
  Tile spare;
  Tile sums;      ///< a block's outputs, or its queries' gradients
  Tile rescales;  ///< a row for each block

  SHEAF_INLINE Tiles(TileArena& arena, const AttentionShape& shape, DType operands)
      : weights(arena.matrix(operands, blocks_at_once * query_block, key_block)),
        score_grads(arena.matrix(operands, blocks_at_once * query_block, key_block)),
        spare(arena.tile(query_block, key_block)),
        sums(arena.tile(query_block, shape.head_size)),
        rescales(arena.tile(blocks_at_once, query_block)) {}

  /// The same memory with the blocks side by side.
  SHEAF_INLINE static Matrix abreast(const Matrix& blocks, Index rows, Index cols) {
    return {blocks.data, blocks.type, rows, cols, blocks_at_once * key_block};
  }
};

/// Consecutive keys, counted from their document's start.
struct Keys {
  int first;
  int count;

  SHEAF_INLINE int end() const { return first + count; }
  SHEAF_INLINE Keys part(int from, int most) const { return {first + from, Kokkos::min(count - from, most)}; }
};

/// The columns of a block of keys that one query sees.
struct Visible {
  int first;
  int end;

  SHEAF_INLINE bool has(int col) const { return (col >= first) & (col < end); }
};

/// Consecutive queries of one head and one piece.
struct Queries {
  int head;
  int kv_head;
  int first_row;
  int rows;
  int reach;  ///< the end of the first query's keys; each later one reaches one further
  int window;
  int first_key_row;
  int document_length;

  SHEAF_INLINE Queries part(int from, int most) const {
    return {head,         kv_head, first_row + from, Kokkos::min(rows - from, most),
            reach + from, window,  first_key_row,    document_length};
  }

  /// Those that any of them sees.
  SHEAF_INLINE Keys keys() const {
    const int first = Kokkos::max(reach - window, 0);
    return {first, Kokkos::min(reach + rows - 1, document_length) - first};
  }

  SHEAF_INLINE Visible visible(Offset row, const Keys& block) const {
    const auto end = reach - block.first + static_cast<int>(row);
    return {end - window, Kokkos::min(end, block.count)};
  }

  /// Their part of a [heads, rows] tile.
  SHEAF_INLINE Row of(const Matrix& per_row) const { return segment(per_row, head, first_row, rows); }
};

struct Call {
  AttentionShape shape;
  AttentionArgs args;
  TableView query_table;
  TableView key_table;
  // The softmax is exp(scale × (score - peak)) / total. A row's maximum and its denominator are kept apart,
  // since one log-sum-exp would lose the denominator beside a huge maximum.
  Matrix peaks;  ///< [query_heads, query_rows]
  Matrix totals;
  float scale;
  DType operands;
  View1<const float> sinks;
  PickedBlocks picked;

  SHEAF_INLINE decltype(auto) tiles_of(const TileTeam& team) const {
    return team.share([&] {
      TileArena arena = team.tiles();
      return Tiles(arena, shape, operands);
    });
  }

  /// As a score, before the scale.
  SHEAF_INLINE float sink(const Queries& q) const { return sinks(q.head) / scale; }

  SHEAF_INLINE int group() const {
    return static_cast<int>(shape.query_heads) / static_cast<int>(shape.kv_heads);
  }

  SHEAF_INLINE Queries queries(const Piece& piece, int head) const {
    const Piece document = key_table.pieces(piece.document);
    const int reach = shape.causal ? piece.offset + 1 : document.length;
    const int whole = reach + piece.length;
    const auto window =
        static_cast<int>(shape.causal && shape.window > 0 ? Kokkos::min(shape.window, Index{whole}) : whole);
    return {head,  head / group(), piece.first_row,    piece.length,
            reach, window,         document.first_row, document.length};
  }

  /// A task is one head's block of queries, from the last to the first. Other chunks' tasks have no rows.
  SHEAF_INLINE Queries queries_of_task(int task) const {
    const auto heads = static_cast<int>(shape.query_heads);
    const Chunk chunk = query_table.chunks(rows_of(query_table.chunks) - 1 - task / heads);
    if (chunk.length == 0 || chunk.index % (query_block / chunk_rows) != 0) return {};
    return queries(query_table.pieces(chunk.piece), task % heads)
        .part(chunk.index * int{chunk_rows}, query_block);
  }

  SHEAF_INLINE Matrix of_queries(const Matrix& matrix, const Queries& q) const {
    return block(matrix, q.first_row, q.rows, q.head * shape.head_size, shape.head_size);
  }

  SHEAF_INLINE Matrix of_keys(const Matrix& matrix, const Queries& q, const Keys& keys) const {
    return block(matrix, q.first_key_row + keys.first, keys.count, q.kv_head * shape.head_size,
                 shape.head_size);
  }

  /// The unscaled scores of a block, on their way to `out`.
  SHEAF_INLINE TileTeam::Block score(const TileTeam& team, const Tiles& tiles, const Queries& q,
                                     const Keys& keys, const Matrix& out) const {
    const bool is_masked =
        shape.index.heads > 0 && picked.write_mask(team, q.first_row, q.reach - 1, keys.first,
                                                   block(tiles.spare, 0, q.rows, 0, keys.count));
    return team.dots(out, of_queries(args.q, q), of_keys(args.k, q, keys), tiles.spare, is_masked);
  }
};

}  // namespace sheaf::attention
