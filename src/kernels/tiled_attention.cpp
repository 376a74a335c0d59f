#include "kernels/math.hpp"
#include "kernels/picked_blocks.hpp"
#include "kernels/unused_rows.hpp"

// FlashAttention-2 (Dao, arXiv:2307.08691): a chunk of queries meets a block of keys at a time, under an
// online softmax.

namespace sheaf {
namespace {

constexpr Index key_block = 256;

struct Tiles {
  Tile scores;
  Tile score_grads;
  Tile sums;  ///< a chunk's outputs, or its queries' gradients
  Tile out_grads;
  View1<float> per_row;

  SHEAF_INLINE Tiles(TileArena& arena, const AttentionShape& shape)
      : scores(arena.tile(chunk_rows, key_block)),
        score_grads(arena.tile(chunk_rows, key_block)),
        sums(arena.tile(chunk_rows, shape.head_size)),
        out_grads(arena.tile(chunk_rows, shape.head_size)),
        per_row(arena.vector(chunk_rows)) {}
};

/// One head's chunk of queries, with the keys that it sees.
struct Queries {
  Index head;
  Index first_row;
  Index rows;
  Index skipped;    ///< the document's keys before the first query's window; the next three start after them
  Index first_key;  ///< its row
  Index keys;       ///< up to the last query's own
  Index seen_at_top;  ///< by the first query; each later one reaches one further, up to `keys`
  Index window;
  // The softmax is exp(scale × (score - peak)) / total. The row's maximum and its denominator are kept apart,
  // since one log-sum-exp would lose the denominator beside a huge maximum.
  View1<float> peak;
  View1<float> total;
};

struct Call {
  AttentionShape shape;
  AttentionArgs args;
  TableView query_table;
  TableView key_table;
  Tile peaks;   ///< [query_heads, query_rows]
  Tile totals;  ///< likewise
  float scale;
  View1<const float> sinks;
  PickedBlocks picked;

  SHEAF_INLINE bool has_sinks() const { return has_extras && shape.sinks; }
  /// As a score, before the scale.
  SHEAF_INLINE float sink(const Queries& q) const { return sinks(q.head) / scale; }

  SHEAF_INLINE Index group() const { return shape.query_heads / shape.kv_heads; }

  SHEAF_INLINE Queries queries(const Chunk& chunk, Index head) const {
    const Piece piece = query_table.pieces(chunk.piece);
    const Piece document = key_table.pieces(piece.document);
    const Index at_top =
        shape.causal ? piece.offset + chunk.first_row - piece.first_row + 1 : document.length;
    const Index window = shape.causal && shape.window > 0 ? shape.window : at_top + chunk.length;
    const Index skipped = Kokkos::max(at_top - window, Index{0});
    return {head,
            chunk.first_row,
            chunk.length,
            skipped,
            document.first_row + skipped,
            Kokkos::min(at_top + chunk.length - 1, Index{document.length}) - skipped,
            at_top - skipped,
            window,
            segment(peaks, head, chunk.first_row, chunk.length),
            segment(totals, head, chunk.first_row, chunk.length)};
  }

  SHEAF_INLINE Matrix of_queries(const Matrix& matrix, const Queries& q) const {
    return block(matrix, q.first_row, q.rows, q.head * shape.head_size, shape.head_size);
  }

  SHEAF_INLINE Matrix of_keys(const Matrix& matrix, const Queries& q, Index first, Index count) const {
    return block(matrix, q.first_key + first, count, q.head / group() * shape.head_size, shape.head_size);
  }

  /// The unscaled scores against the block of keys that starts at `first`.
  SHEAF_INLINE Tile score(const TileTeam& team, const Tiles& tiles, const Queries& q, Index first) const {
    const Tile scores = block(tiles.scores, 0, q.rows, 0, Kokkos::min(q.keys - first, Index{key_block}));
    team.multiply(scores, of_queries(args.q, q), transposed(of_keys(args.k, q, first, cols_of(scores))));
    if (has_extras && shape.index.heads > 0)
      picked.hide_others(team, q.first_row, q.seen_at_top - 1, first, scores, tiles.score_grads);
    return scores;
  }
};

/// The columns of a block of keys that one query sees.
struct Visible {
  int first;
  int end;

  SHEAF_INLINE bool has(int col) const { return (col >= first) & (col < end); }
};

SHEAF_INLINE Visible visible(const Queries& q, Index row, Index first) {
  return {static_cast<int>(q.seen_at_top + row - q.window - first),
          static_cast<int>(Kokkos::min(q.seen_at_top + row, q.keys) - first)};
}

/// A task is one head's chunk of queries.
struct Forward : Call {
  KOKKOS_FUNCTION void operator()(const TileTeam& team, Index task) const {
    const Chunk chunk = query_table.chunks(task / shape.query_heads);
    if (chunk.length == 0) return;
    TileArena arena = team.tiles();
    const Tiles tiles(arena, shape);
    const Queries q = queries(chunk, task % shape.query_heads);
    const Tile sums = row_block(tiles.sums, 0, q.rows);

    team.clear(sums);
    team.each(q.rows, [&](Index r) {
      q.peak(r) = has_sinks() ? sink(q) : -FLT_MAX;
      q.total(r) = has_sinks() ? 1.0F : 0.0F;
    });
    for (Index first = 0; first < q.keys; first += key_block) {
      const Tile scores = score(team, tiles, q, first);
      softmax(team, tiles, q, first, cols_of(scores));
      team.multiply_add(sums, scores, of_keys(args.v, q, first, cols_of(scores)));
    }
    team.each_row(q.rows, [&](Index r) {
      const float inverse = q.keys > 0 ? 1.0F / q.total(r) : 0.0F;
      team.across(cols_of(sums), [&](Index c) { sums(r, c) *= inverse; });
    });
    team.copy(of_queries(args.out, q), sums);
  }

  /// Turns scores into weights under the new maxima, and rescales the earlier sums to match. Each stage
  /// takes all rows before the next starts, so that a CPU overlaps their long chains of arithmetic.
  KOKKOS_FUNCTION void softmax(const TileTeam& team, const Tiles& tiles, const Queries& q, Index first,
                               Index keys) const {
    const Tile scores = tiles.scores;
    const Index width = round_up(keys, tile_lanes);
    const float factor = scale;
    const View1<float> rescale = tiles.per_row;
    team.each_row(q.rows, [&](Index r) {
      const Visible seen = visible(q, r, first);
      const float peak = team.max(width, [&](int c) { return seen.has(c) ? scores(r, c) : -FLT_MAX; });
      team.once([&] { rescale(r) = peak; });
    });
    team.each(q.rows, [&](Index r) {
      const float peak = rescale(r) > q.peak(r) ? rescale(r) : q.peak(r);
      rescale(r) = exp_of((q.peak(r) - peak) * factor);
      q.peak(r) = peak;
    });
    team.each_row(q.rows, [&](Index r) {
      const Visible seen = visible(q, r, first);
      const float peak = q.peak(r);
      team.across(width, [&](int c) {
        const float weight = exp_of((scores(r, c) - peak) * factor);
        scores(r, c) = seen.has(c) ? weight : 0.0F;
      });
    });
    team.each_row(q.rows, [&](Index r) {
      const float total = team.sum(width, [&](Index c) { return scores(r, c); });
      team.once([&] { q.total(r) = q.total(r) * rescale(r) + total; });
    });
    if (first > 0)
      team.each(q.rows, cols_of(tiles.sums), [&](Index r, Index c) { tiles.sums(r, c) *= rescale(r); });
  }
};

/// The gradients of keys and values are summed without atomics: the queries that read one head of a
/// document are split into parts, each part has sums of its own, and `AddParts` adds them in order.
struct GradCall : Call {
  AttentionGrads grads;
  Index parts;
  Tile key_sums;    ///< [kv_heads × parts × key_rows, head_size]
  Tile value_sums;  ///< likewise

  SHEAF_INLINE Tile of_part(const Tile& sums, Index kv_head, Index part, Index first_row, Index rows) const {
    return row_block(sums, (kv_head * parts + part) * shape.key_rows + first_row, rows);
  }
};

/// A task is one part of one key head of one document.
struct Backward : GradCall {
  KOKKOS_FUNCTION void operator()(const TileTeam& team, Index task) const {
    const Index part = task % parts;
    const Index kv_head = task / parts % shape.kv_heads;
    const Index document = task / parts / shape.kv_heads;
    const Piece keys = key_table.pieces(document);
    const Tile key_grads = of_part(key_sums, kv_head, part, keys.first_row, keys.length);
    const Tile value_grads = of_part(value_sums, kv_head, part, keys.first_row, keys.length);
    team.clear(key_grads);
    team.clear(value_grads);

    const Index chunks = query_table.first_chunk(query_table.slots());
    for (Index index = 0; index < chunks; ++index) {
      const Chunk chunk = query_table.chunks(index);
      if (query_table.pieces(chunk.piece).document != document) continue;
      for (Index member = 0; member < group(); ++member) {
        if ((chunk.index * group() + member) % parts != part) continue;
        run_chunk(team, queries(chunk, kv_head * group() + member), key_grads, value_grads);
      }
    }
  }

  KOKKOS_FUNCTION void run_chunk(const TileTeam& team, const Queries& q, const Tile& key_grads,
                                 const Tile& value_grads) const {
    TileArena arena = team.tiles();
    const Tiles tiles(arena, shape);
    const Tile sums = row_block(tiles.sums, 0, q.rows);
    const Tile out_grads = row_block(tiles.out_grads, 0, q.rows);
    const float factor = scale;

    team.copy(sums, of_queries(args.out, q));
    team.copy(out_grads, of_queries(grads.out, q));
    team.each_row(q.rows, [&](Index r) {
      const float centre = team.sum(cols_of(sums), [&](Index c) { return sums(r, c) * out_grads(r, c); });
      team.once([&] { tiles.per_row(r) = centre; });
    });
    if (has_sinks()) {
      const Tile sink_grads = view_of<float>(block(grads.sinks, q.first_row, q.rows, q.head, 1));
      team.each(q.rows, [&](Index r) {
        sink_grads(r, 0) = -exp_of((sink(q) - q.peak(r)) * factor) / q.total(r) * tiles.per_row(r);
      });
    }
    team.clear(sums);
    for (Index first = 0; first < q.keys; first += key_block) {
      const Tile weights = score(team, tiles, q, first);
      const Index count = cols_of(weights);
      const Tile score_grads = block(tiles.score_grads, 0, q.rows, 0, count);
      team.multiply(score_grads, out_grads, transposed(of_keys(args.v, q, first, count)));
      team.each_row(q.rows, [&](Index r) {
        const Visible seen = visible(q, r, first);
        const float peak = q.peak(r);
        const float inverse = 1.0F / q.total(r);
        const float centre = tiles.per_row(r);
        team.across(round_up(count, tile_lanes), [&](int c) {
          const float weight = exp_of((tiles.scores(r, c) - peak) * factor) * inverse;
          const float grad = weight * (tiles.score_grads(r, c) - centre) * factor;
          tiles.scores(r, c) = seen.has(c) ? weight : 0.0F;
          tiles.score_grads(r, c) = seen.has(c) ? grad : 0.0F;
        });
      });
      team.multiply_add(row_block(value_grads, q.skipped + first, count), transposed(weights), out_grads);
      team.multiply_add(row_block(key_grads, q.skipped + first, count), transposed(score_grads),
                        of_queries(args.q, q));
      team.multiply_add(sums, score_grads, of_keys(args.k, q, first, count));
    }
    team.copy(of_queries(grads.q, q), sums);
  }
};

/// A task is one head's chunk of keys.
struct AddParts : GradCall {
  KOKKOS_FUNCTION void operator()(const TileTeam& team, Index task) const {
    const Chunk chunk = key_table.chunks(task / shape.kv_heads);
    if (chunk.length == 0) return;
    add(team, chunk, task % shape.kv_heads, key_sums, grads.k);
    add(team, chunk, task % shape.kv_heads, value_sums, grads.v);
  }

  KOKKOS_FUNCTION void add(const TileTeam& team, const Chunk& chunk, Index head, const Tile& sums,
                           const Matrix& out) const {
    const Tile total = of_part(sums, head, 0, chunk.first_row, chunk.length);
    for (Index part = 1; part < parts; ++part) {
      const Tile term = of_part(sums, head, part, chunk.first_row, chunk.length);
      team.each(rows_of(total), cols_of(total), [&](Index r, Index c) { total(r, c) += term(r, c); });
    }
    team.copy(block(out, chunk.first_row, chunk.length, head * cols_of(total), cols_of(total)), total);
  }
};

class TiledAttention final : public Attention {
 public:
  TiledAttention(const Device& device, const TileMath& math, const AttentionShape& shape)
      : shape_(shape), pool_(device, math) {
    pool_.reserve<Tiles>(shape);
    if (shape.index.heads > 0) pool_.reserve<PickBlocks::Tiles>(shape);
    // Enough tasks for the teams even in one document, within a bound on the parts' memory.
    constexpr Index most_tasks = 32;
    parts_ = ceil_div(std::min(pool_.teams(), most_tasks), shape.kv_heads);
  }

  std::string name() const override { return pool_.name(); }

  Index saved_bytes() const override {
    Arena saved;
    bind({}, saved);
    return saved.used();
  }

  Index scratch_bytes() const override {
    Arena scratch;
    pool_.take_tiles(scratch);
    take_sums(scratch);
    take_sums(scratch);
    return scratch.used();
  }

  void forward(const AttentionArgs& args) override {
    Arena saved(args.workspace.saved);
    Arena scratch(args.workspace.scratch);
    const Tile tiles = pool_.take_tiles(scratch);
    const Call call = bind(args, saved);
    pool_.run("Sheaf::Attention::pick", shape_.index.heads > 0 ? args.queries.chunk_slots() : 0, tiles,
              PickBlocks{shape_, args.index_queries, args.index_keys, call.query_table, call.key_table,
                         call.picked});
    pool_.run("Sheaf::Attention::forward", args.queries.chunk_slots() * shape_.query_heads, tiles,
              Forward{call});
    clear_unused_rows(pool_.device(), args.queries, args.out);
  }

  void backward(const AttentionArgs& args, const AttentionGrads& grads) override {
    Arena saved(args.workspace.saved);
    Arena scratch(args.workspace.scratch);
    const Tile tiles = pool_.take_tiles(scratch);
    const GradCall call{bind(args, saved), grads, parts_, take_sums(scratch), take_sums(scratch)};
    pool_.run("Sheaf::Attention::backward", args.keys.slots * shape_.kv_heads * parts_, tiles,
              Backward{call});
    pool_.run("Sheaf::Attention::add_parts", args.keys.chunk_slots() * shape_.kv_heads, tiles,
              AddParts{call});
    clear_unused_rows(pool_.device(), args.queries, grads.q);
    if (shape_.sinks) clear_unused_rows(pool_.device(), args.queries, grads.sinks);
    clear_unused_rows(pool_.device(), args.keys, grads.k);
    clear_unused_rows(pool_.device(), args.keys, grads.v);
  }

 private:
  Call bind(const AttentionArgs& args, Arena& saved) const {
    const auto per_row = [&] {
      return view_of<float>(saved.matrix(DType::f32, shape_.query_heads, shape_.query_rows));
    };
    return {shape_,
            args,
            TableView(args.queries),
            TableView(args.keys),
            per_row(),
            per_row(),
            shape_.softmax_scale(),
            view_of(args.sinks, shape_.query_heads),
            {shape_.index, view_of(saved.take<std::int32_t>(shape_.query_rows * shape_.index.picks),
                                   shape_.query_rows, shape_.index.picks)}};
  }

  Tile take_sums(Arena& scratch) const {
    return view_of<float>(
        scratch.matrix(DType::f32, shape_.kv_heads * parts_ * shape_.key_rows, shape_.head_size));
  }

  AttentionShape shape_;
  TeamPool pool_;
  Index parts_ = 1;
};

}  // namespace

std::unique_ptr<Attention> make_tiled_attention(const Device& device, const TileMath& math,
                                                const AttentionShape& shape) {
  return std::make_unique<TiledAttention>(device, math, shape);
}

}  // namespace sheaf
