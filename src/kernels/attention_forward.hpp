#pragma once

#include "kernels/attention_block.hpp"

namespace sheaf::attention {

struct Forward : Call {
  KOKKOS_FUNCTION void operator()(const TileTeam& team, int task) const {
    const Queries q = queries_of_task(task);
    if (q.rows == 0) return;
    const Tiles& tiles = tiles_of(team);
    const Tile sums = row_block(tiles.sums, 0, q.rows);
    const Row peak = q.of(peaks);
    const Row total = q.of(totals);
    const Keys seen = q.keys();

    team.each(q.rows, [&](Offset r) {
      peak(r) = shape.sinks ? sink(q) : -FLT_MAX;
      total(r) = shape.sinks ? 1.0F : 0.0F;
    });
    for (int first = 0; first < seen.count; first += blocks_at_once * key_block) {
      const Keys keys = seen.part(first, blocks_at_once * key_block);
      const Matrix weights = Tiles::abreast(tiles.weights, q.rows, keys.count);
      for (int col = 0; col < keys.count; col += key_block) {
        const Keys some = keys.part(col, key_block);
        weigh(team, tiles, q, some, col_block(weights, col, some.count),
              segment(tiles.rescales, col / key_block, 0, q.rows));
      }
      const Gemm product{weights, of_keys(args.v, q, keys), as_matrix(sums),
                         first > 0 ? as_matrix(sums) : Matrix{}};
      team.multiply(product, row_block(tiles.rescales, 0, ceil_div(keys.count, key_block)));
    }
    team.each(q.rows, [&](Offset r) { tiles.rescales(0, r) = 1.0F / total(r); });
    with_view(of_queries(args.out, q), [&](const auto out) {
      team.update(q.rows, shape.head_size, [&](Offset r, Offset c, auto put) {
        const float value = sums(r, c) * tiles.rescales(0, r);
        put(out(r, c), seen.count > 0 ? value : 0.0F);
      });
    });
  }

  /// Writes a block's weights under the new maxima, and the factors that bring earlier sums under them.
  SHEAF_INLINE void weigh(const TileTeam& team, const Tiles& tiles, const Queries& q, const Keys& keys,
                          const Matrix& weights, const Row& rescale) const {
    const Row peak = q.of(peaks);
    const Row total = q.of(totals);

    const float factor = scale;
    TileTeam::Block scores = score(team, tiles, q, keys, weights);
    scores.reduce_rows<JoinMax>(
        [&](Offset r) {
          return [seen = q.visible(r, keys)](int c, float value) { return seen.has(c) ? value : -FLT_MAX; };
        },
        [&](Offset r, float highest) {
          const float raised = highest > peak(r) ? highest : peak(r);
          rescale(r) = exp_of((peak(r) - raised) * factor);
          peak(r) = raised;
        });
    scores.map([&](Offset r) {
      return [seen = q.visible(r, keys), highest = peak(r), factor](int c, float value) {
        const float weight = exp_of((value - highest) * factor);
        return seen.has(c) ? weight : 0.0F;
      };
    });
    scores.store(weights);
    scores.reduce_rows<JoinSum>([](Offset) { return [](int, float weight) { return weight; }; },
                                [&](Offset r, float sum) { total(r) = total(r) * rescale(r) + sum; });
  }
};

}  // namespace sheaf::attention
