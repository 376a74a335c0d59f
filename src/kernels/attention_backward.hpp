#pragma once

#include "kernels/attention_block.hpp"

namespace sheaf::attention {

/// The gradients of keys and values are summed without atomics: the queries that read one head of a
/// document are split into parts, each part has sums of its own, and `AddParts` adds them in order.
struct GradCall : Call {
  AttentionGrads grads;
  int parts;
  Matrix centres;     ///< [query_heads, query_rows]: an output's dot product with its gradient
  Matrix key_sums;    ///< [kv_heads × parts × key_rows, head_size]
  Matrix value_sums;  ///< likewise

  SHEAF_INLINE Tile of_part(const Matrix& sums, Index kv_head, Index part, Index first_row,
                            Index rows) const {
    return as_tile(row_block(sums, (kv_head * parts + part) * shape.key_rows + first_row, rows));
  }

  /// Writes one block's weights, and its scores' gradients.
  SHEAF_INLINE void differentiate(const TileTeam& team, const Tiles& tiles, const Queries& q,
                                  const Keys& keys, const Matrix& weights, const Matrix& score_grads) const {
    const float factor = scale;
    {
      TileTeam::Block scores = score(team, tiles, q, keys, weights);
      const Row peak = q.of(peaks);
      const Row total = q.of(totals);
      scores.map([&](Offset r) {
        return [seen = q.visible(r, keys), highest = peak(r), inverse = inverse_of(total(r)), factor](
                   int c, float value) {
          const float weight = exp_of((value - highest) * factor) * inverse;
          return seen.has(c) ? weight : 0.0F;
        };
      });
      scores.store(weights);
    }
    TileTeam::Block pulls =
        team.dots(score_grads, of_queries(grads.out, q), of_keys(args.v, q, keys), tiles.spare);
    const Row centre = q.of(centres);
    pulls.map(weights, [&](Offset r) {
      return [seen = q.visible(r, keys), mean = centre(r), factor](int c, float pull, float weight) {
        const float grad = weight * (pull - mean) * factor;
        return seen.has(c) ? grad : 0.0F;
      };
    });
    pulls.store(score_grads);
  }

  SHEAF_INLINE void add_to_keys(const TileTeam& team, const Queries& q, const Keys& keys, Index part,
                                const Matrix& weights, const Matrix& score_grads) const {
    const auto own = [&](const Matrix& sums) {
      return of_part(sums, q.kv_head, part, q.first_key_row + keys.first, keys.count);
    };
    team.multiply_add(own(value_sums), transposed(weights), of_queries(grads.out, q));
    team.multiply_add(own(key_sums), transposed(score_grads), of_queries(args.q, q));
  }

  /// Takes a block of queries through all its keys.
  SHEAF_INLINE void complete_queries(const TileTeam& team, const Queries& q, Index part) const {
    const Tiles& tiles = tiles_of(team);
    const Tile sums = row_block(tiles.sums, 0, q.rows);
    const Keys seen = q.keys();
    write_centres(team, q);
    if (seen.count <= 0) team.clear(sums);
    for (int first = 0; first < seen.count; first += blocks_at_once * key_block) {
      const Keys keys = seen.part(first, blocks_at_once * key_block);
      const Matrix score_grads = Tiles::abreast(tiles.score_grads, q.rows, keys.count);
      for (int col = 0; col < keys.count; col += key_block) {
        const Keys some = keys.part(col, key_block);
        const Matrix weights = block(tiles.weights, 0, q.rows, 0, some.count);
        differentiate(team, tiles, q, some, weights, col_block(score_grads, col, some.count));
        if constexpr (keys_take_all)
          add_to_keys(team, q, some, part, weights, col_block(score_grads, col, some.count));
      }
      team.multiply(sums, score_grads, of_keys(args.k, q, keys), first > 0);
    }
    team.copy(of_queries(grads.q, q), sums);
  }

  /// And the sinks' gradients.
  SHEAF_INLINE void write_centres(const TileTeam& team, const Queries& q) const {
    const Row centre = q.of(centres);
    with_view(of_queries(args.out, q), [&](const auto out) {
      const auto d_out = view_like(out, of_queries(grads.out, q));
      team.sum_rows(
          q.rows, shape.head_size,
          [&](Offset r, Offset c, auto) { return widened(out(r, c)) * widened(d_out(r, c)); },
          [&](Offset r, float sum) { centre(r) = sum; });
    });
    if (!shape.sinks) return;
    const Tile sink_grads = as_tile(block(grads.sinks, q.first_row, q.rows, q.head, 1));
    team.each(q.rows, [&](Index r) {
      sink_grads(r, 0) = -exp_of((sink(q) - q.of(peaks)(r)) * scale) / q.of(totals)(r) * centre(r);
    });
  }
};

/// For the queries that `KeyGrads` does not complete.
struct QueryGrads : GradCall {
  KOKKOS_FUNCTION void operator()(const TileTeam& team, int task) const {
    const Queries q = queries_of_task(task);
    if (q.rows > 0 && (!keys_take_all || q.keys().count <= 0)) complete_queries(team, q, 0);
  }
};

/// A task is one part of the queries that read one head of a block of keys, or of a whole document.
struct KeyGrads : GradCall {
  KOKKOS_FUNCTION void operator()(const TileTeam& team, int task) const {
    const int part = task % parts;
    const int kv_head = task / parts % static_cast<int>(shape.kv_heads);
    const Chunk chunk = key_table.chunks(task / parts / static_cast<int>(shape.kv_heads));
    if (chunk.length == 0 || (keys_take_all ? chunk.index : chunk.index % (key_block / chunk_rows)) != 0)
      return;
    const Keys all{0, key_table.pieces(chunk.piece).length};
    const Keys keys = keys_take_all ? all : all.part(chunk.index * int{chunk_rows}, key_block);
    team.clear(of_part(key_sums, kv_head, part, chunk.first_row, keys.count));
    team.clear(of_part(value_sums, kv_head, part, chunk.first_row, keys.count));

    constexpr int rows_at_once = blocks_at_once * query_block;
    int turn = 0;
    for (int slot = 0; slot < query_table.slots(); ++slot) {
      const Piece piece = query_table.pieces(slot);
      if (piece.length == 0 || piece.document != chunk.piece) continue;
      Queries readers = queries(piece, kv_head * group());
      readers.rows = Kokkos::min(readers.rows, keys.end() + readers.window - readers.reach);
      for (int first = Kokkos::max(keys.first + 1 - readers.reach, 0); first < readers.rows;
           first += rows_at_once) {
        for (readers.head = kv_head * group(); readers.head < (kv_head + 1) * group(); ++readers.head) {
          if (turn++ % parts != part) continue;
          if constexpr (keys_take_all) {
            complete_queries(team, readers.part(first, rows_at_once), part);
          } else {
            add_queries(team, readers.part(first, rows_at_once), keys, part);
          }
        }
      }
    }
  }

  SHEAF_INLINE void add_queries(const TileTeam& team, const Queries& q, const Keys& keys, Index part) const {
    const Tiles& tiles = tiles_of(team);
    const Matrix weights = block(tiles.weights, 0, q.rows, 0, keys.count);
    const Matrix score_grads = block(tiles.score_grads, 0, q.rows, 0, keys.count);
    for (int row = 0; row < q.rows; row += query_block) {
      const Queries some = q.part(row, query_block);
      differentiate(team, tiles, some, keys, row_block(weights, row, some.rows),
                    row_block(score_grads, row, some.rows));
    }
    add_to_keys(team, q, keys, part, weights, score_grads);
  }
};

/// A task is one head's chunk of keys.
struct AddParts : GradCall {
  KOKKOS_FUNCTION void operator()(const TileTeam& team, int task) const {
    const Chunk chunk = key_table.chunks(task / shape.kv_heads);
    if (chunk.length == 0) return;
    const Index head = task % shape.kv_heads;
    for (const bool of_values : {false, true}) {
      const Matrix& sums = of_values ? value_sums : key_sums;
      const Tile total = of_part(sums, head, 0, chunk.first_row, chunk.length);
      for (Index part = 1; part < parts; ++part) {
        const Tile term = of_part(sums, head, part, chunk.first_row, chunk.length);
        team.update(chunk.length, shape.head_size,
                    [&](Offset r, Offset c, auto put) { put(total(r, c), total(r, c) + term(r, c)); });
      }
      team.copy(block(of_values ? grads.v : grads.k, chunk.first_row, chunk.length, head * shape.head_size,
                      shape.head_size),
                total);
    }
  }
};

}  // namespace sheaf::attention
