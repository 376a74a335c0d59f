#pragma once

#include "backend/delta.hpp"
#include "kernels/math.hpp"
#include "kernels/team.hpp"

// The delta rule on a chunk of rows, after Yang, Kautz and Hatamizadeh, "Gated Delta Networks",
// arXiv:2412.06464.
// With S the state before the chunk, D[i][j] the decay from row j to row i, γ the decay from the chunk's
// start, and e the last row of D:
//
//   P = D ⊙ Q Kᵀ up to the diagonal         U  = (1 + A)⁻¹ β (V − γ K S)
//   A = β D ⊙ K Kᵀ below it                 O  = γ Q S + P U
//                                           S′ = γ[last] S + Kᵀ (e U)
//
// Q stands on top of K in one tile, so that one GEMM serves both; other tiles are stacked to match.
//
// Each pass has three stages. Only `carry` needs the chunks of a piece in order: it takes S, or its gradient,
// from one to the next. `begin` and `finish` do the rest, before and after it.

namespace sheaf::delta {

/// What the backward pass needs besides the inputs.
struct Saved {
  Matrix states;   ///< [chunks, value_heads, key_size] rows: S, for all but a piece's first chunk
  Matrix updates;  ///< [value_heads, rows] rows: U
  Matrix outputs;  ///< likewise: O
};

struct Call {
  DeltaShape shape;
  DType operands;
  Matrix projected;
  Matrix convolved;  ///< q, k and v before SiLU, in fp32
  RowView<const float> a_log;
  RowView<const float> dt_bias;
  RowView<const float> norm;
  Matrix out;
  Saved saved;
};

/// log(1 + exp(x)) by the series of atanh, which vectorises.
SHEAF_INLINE float softplus(float x) {
  const float small = exp_of(-fabsf(x));
  const float t = small / (2.0F + small);
  const float t2 = t * t;
  const float tail = 1.0F / 9 + t2 * (1.0F / 11 + t2 * (1.0F / 13));
  return (x > 0.0F ? x : 0.0F) +
         2.0F * t * (1.0F + t2 * (1.0F / 3 + t2 * (1.0F / 5 + t2 * (1.0F / 7 + t2 * tail))));
}

SHEAF_INLINE Index group_of(const DeltaShape& shape) {
  return static_cast<int>(shape.value_heads) / static_cast<int>(shape.key_heads);
}

struct Place {
  Chunk chunk;
  int slot;      ///< in the table of chunks
  bool is_last;  ///< of its piece
  int key_head;
};

/// The output's gate is factor(z) × sigmoid(z). It has no selection, which would keep loops from vectorising.
struct OutputGate {
  float slope;  ///< of the factor: 1 for SiLU, and 0 for the sigmoid

  SHEAF_INLINE explicit OutputGate(const DeltaShape& shape) : slope(shape.sigmoid_gate ? 0.0F : 1.0F) {}
  SHEAF_INLINE float factor(float z) const { return slope * z + (1.0F - slope); }
};

/// Tiles of which each value head of a key head has one.
class PerMember {
 public:
  SHEAF_INLINE PerMember(TileArena& arena, const DeltaShape& shape, Index rows, Index cols,
                         DType type = DType::f32)
      : all_(arena.matrix(type, group_of(shape) * rows, cols)), rows_(rows) {}

  SHEAF_INLINE Matrix matrix(Index member) const { return row_block(all_, member * rows_, rows_); }
  SHEAF_INLINE Tile operator()(Index member) const { return as_tile(matrix(member)); }

 private:
  Matrix all_;
  Index rows_;
};

/// Each is a value for every row.
enum class Gate : std::uint8_t {
  b,
  a,  ///< with its bias
  beta,
  log_keep,
  keep,  ///< a row's own decay
  gamma,
  count
};

/// Those of one key head of one chunk. "dX" is the gradient of X.
struct Tiles {
  // These link the stages.
  Matrix qk;         ///< [Q; K]
  Tile dots;         ///< [Q Kᵀ; K Kᵀ]
  Row factors;       ///< that give the rows of [Q; K] their lengths
  PerMember mixes;   ///< [P; A]
  PerMember decays;  ///< D
  PerMember gates;
  PerMember flows;         ///< [dO; dR]
  PerMember d_states;      ///< dS′
  PerMember through_ends;  ///< e ⊙ de

  // These are the team's own.
  PerMember states;  ///< S or dS, which `carry` leaves to the next chunk
  Tile active;       ///< q and k after SiLU, or their gradient
  Tile reads;        ///< [Q S; K S]
  Matrix scaled;     ///< an operand whose rows have factors
  Tile d_dots;
  Tile d_mix;
  Row inverse_rms;  ///< of the rows of O
  Row d_beta;
  Row d_log_keep;
  Row per_row;
  Row through_state;

  /// What it takes from `links` is linear in the `rows`. A piece's last chunk never uses what it takes from
  /// `full_links`.
  SHEAF_INLINE Tiles(TileArena& links, TileArena& full_links, TileArena& own, const DeltaShape& shape,
                     DType operands, Index rows)
      : qk(links.matrix(operands, 2 * rows, shape.key_size)),
        dots(links.tile(2 * rows, chunk_rows)),
        factors(links.vector(2 * chunk_rows)),
        mixes(links, shape, 2 * rows, chunk_rows),
        decays(links, shape, rows, chunk_rows),
        gates(links, shape, static_cast<Index>(Gate::count), chunk_rows),
        flows(links, shape, 2 * rows, shape.value_size),
        d_states(full_links, shape, shape.key_size, shape.value_size, operands),
        through_ends(links, shape, 1, chunk_rows),
        states(own, shape, shape.key_size, shape.value_size),
        active(own.tile(2 * chunk_rows, shape.key_size)),
        reads(own.tile(2 * chunk_rows, shape.value_size)),
        scaled(own.matrix(operands, 2 * chunk_rows, shape.value_size)),
        d_dots(own.tile(2 * chunk_rows, chunk_rows)),
        d_mix(own.tile(2 * chunk_rows, chunk_rows)),
        inverse_rms(own.vector(chunk_rows)),
        d_beta(own.vector(chunk_rows)),
        d_log_keep(own.vector(chunk_rows)),
        per_row(own.vector(2 * chunk_rows)),
        through_state(own.vector(shape.key_size)) {}
};

/// What both passes compute of one key head of one chunk.
class Stages {
 public:
  SHEAF_INLINE Stages(const Call& call, const Tiles& tiles, const Place& place)
      : call_(call), shape_(call.shape), t_(tiles), place_(place), n_(place.chunk.length) {}

 protected:
  SHEAF_INLINE Row gate(Gate which, Index member) const {
    return segment(t_.gates(member), static_cast<Index>(which), 0, chunk_rows);
  }
  /// e
  SHEAF_INLINE Row to_end(Index member) const { return segment(t_.decays(member), n_ - 1, 0, chunk_rows); }

  SHEAF_INLINE Index value_head(Index member) const { return place_.key_head * group_of(shape_) + member; }
  SHEAF_INLINE bool is_first() const { return place_.chunk.index == 0; }
  SHEAF_INLINE bool is_last() const { return place_.is_last; }

  template <class M>
  SHEAF_INLINE M upper(const M& tile) const {
    return row_block(tile, 0, n_);
  }
  template <class M>
  SHEAF_INLINE M lower(const M& tile) const {
    return row_block(tile, n_, n_);
  }
  template <class M>
  SHEAF_INLINE M stacked(const M& tile) const {
    return row_block(tile, 0, 2 * n_);
  }
  /// Of a tile with a column for each row of the chunk. Loops over such tiles take all `chunk_rows` columns.
  SHEAF_INLINE Tile narrow(const Tile& tile) const { return col_block(tile, 0, n_); }

  SHEAF_INLINE Matrix head_columns(const Matrix& matrix, Index first_col, Index member, Index size) const {
    return block(matrix, place_.chunk.first_row, n_, first_col + value_head(member) * size, size);
  }

  SHEAF_INLINE Tile values(Index member) const {
    return as_tile(head_columns(call_.convolved, 2 * shape_.key_width(), member, shape_.value_size));
  }

  /// The chunk's convolved rows, from its q on.
  SHEAF_INLINE Tile queries_and_keys() const {
    return as_tile(block(call_.convolved, place_.chunk.first_row, n_, place_.key_head * shape_.key_size,
                         shape_.key_width() + shape_.key_size));
  }

  /// Its element for a place in the stacked q and k.
  SHEAF_INLINE float& unstacked(const Tile& rows, Offset r, Offset c) const {
    const Offset is_key = r >= n_;
    return rows(r - is_key * n_, c + is_key * static_cast<Offset>(shape_.key_width()));
  }

  SHEAF_INLINE Tile saved_rows(const Matrix& saved, Index member) const {
    return as_tile(row_block(saved, value_head(member) * shape_.rows + place_.chunk.first_row, n_));
  }

  /// A state is saved only after a full chunk, so those of two chunks never fall in the same `chunk_rows`
  /// rows.
  SHEAF_INLINE Matrix saved_state(Index member) const {
    const Index index = place_.chunk.first_row / chunk_rows * shape_.value_heads + value_head(member);
    return row_block(call_.saved.states, index * shape_.key_size, shape_.key_size);
  }

  /// SiLU, the norms of q and k, and their dot products.
  SHEAF_INLINE void prepare_keys(const TileTeam& team) const {
    const float query_scale = 1.0F / sqrtf(static_cast<float>(shape_.key_size));
    const Tile in = queries_and_keys();
    const auto term = [&](Offset r, Offset c, auto put) {
      const float value = silu(unstacked(in, r, c));
      put(t_.active(r, c), value);
      return value * value;
    };
    team.sum_rows(2 * n_, shape_.key_size, term, [&](Offset r, float squares) {
      t_.factors(r) = (r < n_ ? query_scale : 1.0F) / sqrtf(squares + 1e-6F);
    });
    with_view(t_.qk, [&](const auto qk) {
      team.update(2 * n_, shape_.key_size,
                  [&](Offset r, Offset c, auto put) { put(qk(r, c), t_.active(r, c) * t_.factors(r)); });
    });
    team.multiply(narrow(stacked(t_.dots)), stacked(t_.qk), transposed(lower(t_.qk)));
  }

  /// One value head's gates and decays, and P on top of A.
  SHEAF_INLINE void prepare_head(const TileTeam& team, Index member) const {
    const Row b = gate(Gate::b, member);
    const Row a = gate(Gate::a, member);
    const Row strength = gate(Gate::beta, member);
    const Row log_kept = gate(Gate::log_keep, member);
    const Row kept = gate(Gate::keep, member);
    const float rate = decay_rate(member);
    const float bias = call_.dt_bias(value_head(member));
    with_view(head_columns(call_.projected, shape_.b_column(), member, 1), [&](const auto b_in) {
      const auto a_in = view_like(b_in, head_columns(call_.projected, shape_.a_column(), member, 1));
      team.each(n_, [&](Offset r) {
        const float a_raw = widened(a_in(r, 0));
        b(r) = widened(b_in(r, 0));
        a(r) = a_raw + bias;
      });
    });
    team.each(n_, [&](Offset r) {
      const float logarithm = -rate * softplus(a(r));
      strength(r) = sigmoid(b(r));
      log_kept(r) = logarithm;
      kept(r) = exp_of(logarithm);
    });

    // Products of the rows' decays: differences of summed logarithms would lose a weak decay that
    // follows a very strong one.
    const Tile decay = t_.decays(member);

    team.sweep(upper(decay), false, [&](Offset i, int j, float above) {
      const float decayed = flushed(above * kept(i));
      return j == static_cast<int>(i) ? 1.0F : decayed;
    });
    const Row from_start = gate(Gate::gamma, member);
    team.each(n_, [&](Offset i) { from_start(i) = flushed(kept(0) * decay(i, 0)); });
    const Tile mix = t_.mixes(member);
    team.update(n_, chunk_rows, [&](Offset i, Offset j, auto put) {
      const float of_query = decay(i, j) * t_.dots(i, j);
      const float of_key = strength(i) * decay(i, j) * t_.dots(n_ + i, j);
      put(mix(i, j), before(j, i + 1) ? of_query : 0.0F);
      put(mix(n_ + i, j), before(j, i) ? of_key : 0.0F);
    });
  }

  /// Copies a state, or its gradient, to where products read it, and decays it through the chunk.
  SHEAF_INLINE void set_aside(const TileTeam& team, Index member, const Matrix& copy) const {
    const Tile state = t_.states(member);
    const float kept = gate(Gate::gamma, member)(n_ - 1);
    with_view(copy, [&](const auto to) {
      team.update(shape_.key_size, shape_.value_size, [&](Offset r, Offset c, auto put) {
        const float value = state(r, c);
        put(to(r, c), value);
        put(state(r, c), kept * value);
      });
    });
  }

  /// Returns e U.
  SHEAF_INLINE Matrix lasting_updates(const TileTeam& team, Index member) const {
    const Tile u = saved_rows(call_.saved.updates, member);
    const Row e = to_end(member);
    with_view(t_.scaled, [&](const auto lasting) {
      team.update(n_, shape_.value_size,
                  [&](Offset r, Offset c, auto put) { put(lasting(r, c), e(r) * u(r, c)); });
    });
    return upper(t_.scaled);
  }

  SHEAF_INLINE float decay_rate(Index member) const { return expf(call_.a_log(value_head(member))); }

  SHEAF_INLINE void measure_outputs(const TileTeam& team, const Tile& o) const {
    const auto size = static_cast<float>(cols_of(o));
    team.sum_rows(
        n_, cols_of(o), [&](Offset r, Offset c, auto) { return o(r, c) * o(r, c); },
        [&](Offset r, float squares) { t_.inverse_rms(r) = 1.0F / sqrtf(squares / size + shape_.norm_eps); });
  }

  /// Compares in 32 bits, the width of the values that it selects.
  SHEAF_INLINE static bool before(Offset j, Offset i) { return static_cast<int>(j) < static_cast<int>(i); }

  /// Drops decays too small to matter before they become subnormal, which many CPUs are slow at.
  SHEAF_INLINE static float flushed(float decay) { return decay < 1e-18F ? 0.0F : decay; }

  const Call& call_;
  const DeltaShape& shape_;
  const Tiles& t_;
  Place place_;
  Offset n_;  ///< rows
};

}  // namespace sheaf::delta
