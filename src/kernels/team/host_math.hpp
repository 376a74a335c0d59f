#pragma once

#include <KokkosBatched_Trsm_Decl.hpp>

#include "kernels/team/host_loops.hpp"
#include "kernels/tiled.hpp"

// The tile arithmetic of a host's team. Its larger functions stay out of line, to compile quickly.

#ifdef SHEAF_CHECKED
#define SHEAF_UNSANITIZED __attribute__((no_sanitize("address", "undefined")))
#else
#define SHEAF_UNSANITIZED
#endif

namespace sheaf::team_math {

inline constexpr int side = 64;   // of the square block of outputs that is summed at a time
inline constexpr int depth = 64;  // terms staged at a time

/// to[k][i] = term `first_term + k` of line `first_line + i`. A line is a row of `from` or a column.
SHEAF_INLINE void stage(const Loops& team, float (*to)[side], const ConstMatrix& from, bool lines_are_rows,
                        Index first_line, Index lines, Index first_term, Index terms) {
  with_view(from, [&](const auto in) {
    if (lines_are_rows) {
      team.update(lines, terms, [&](Index i, Index k, auto put) {
        put(to[k][i], load<float>(in, first_line + i, first_term + k));
      });
    } else {
      team.update(terms, lines, [&](Index k, Index i, auto put) {
        put(to[k][i], load<float>(in, first_term + k, first_line + i));
      });
    }
  });
  team.update(terms, side - lines, [&](Index k, Index i, auto put) { put(to[k][lines + i], 0.0F); });
}

struct alignas(64) Staging {
  float a[depth][side];
  float b[depth][side];
  float sums[side][side];
};

/// Adds the staged terms to the sums, a block of registers at a time. Its few indices are bounded by
/// constants, and sanitizing them would take most of a checked test's time.
SHEAF_UNSANITIZED inline void add_staged(Staging& staged, int rows, int cols, int terms) {
  // Spelled out, since the compiler leaves an array of floats in memory. It takes eight vectors of sums or
  // more to keep the multipliers busy.
  constexpr int lanes = has_wide_vectors ? 16 : packet_size;
  using Vector = float __attribute__((vector_size(lanes * sizeof(float)), may_alias));
  constexpr int down = 4;
  constexpr int across = has_wide_vectors ? 4 : 2;
  for (int row = 0; row < rows; row += down) {
    for (int col = 0; col < cols; col += across * lanes) {
      Vector sums[down * across] = {};
      for (int k = 0; k < terms; ++k) {
        const auto* right = reinterpret_cast<const Vector*>(&staged.b[k][col]);
#pragma GCC unroll 16
        for (int i = 0; i < down * across; ++i) sums[i] += staged.a[k][row + i / across] * right[i % across];
      }
#pragma GCC unroll 16
      for (int i = 0; i < down * across; ++i)
        reinterpret_cast<Vector*>(&staged.sums[row + i / across][col])[i % across] += sums[i];
    }
  }
}

__attribute__((noinline)) inline void multiply_plainly(const Loops& team, const Gemm& p) {
  static thread_local Staging own;
  Staging& staged = own;
  for (Index row = 0; row < p.out.rows; row += side) {
    for (Index col = 0; col < p.out.cols; col += side) {
      const auto rows = static_cast<int>(std::min<Index>(p.out.rows - row, side));
      const auto cols = static_cast<int>(std::min<Index>(p.out.cols - col, side));
      team.update(side, side, [&](Index r, Index c, auto put) { put(staged.sums[r][c], 0.0F); });
      for (Index first = 0; first < p.inner(); first += depth) {
        const auto terms = static_cast<int>(std::min<Index>(p.inner() - first, depth));
        stage(team, staged.a, p.a, !p.transpose_a, row, rows, first, terms);
        stage(team, staged.b, p.b, p.transpose_b, col, cols, first, terms);
        add_staged(staged, rows, cols, terms);
      }
      with_view(p.out, [&](const auto out) {
        const auto addend = view_like(out, p.addend);
        team.update(rows, cols, [&](Index r, Index c, auto put) {
          const float added = addend.data() ? load<float>(addend, row + r, col + c) : 0.0F;
          put(out(row + r, col + c), staged.sums[r][c] + added);
        });
      });
    }
  }
}

/// The rest of `TileTeam` on a host.
class Arithmetic : public Loops {
 public:
  static constexpr Index block_rows = chunk_rows;
  static constexpr Index block_cols = 256;

  SHEAF_INLINE Arithmetic(const Team& member, const TileMath& math) : Loops(member), math_(math) {}

  SHEAF_INLINE void multiply(const Gemm& product) const {
    math_.multiply ? math_.multiply(product) : multiply_plainly(*this, product);
  }

  SHEAF_INLINE void multiply(const Gemm& product, const Tile& factors) const {
    assert(rows_of(factors) == 1);
    const Tile sums = view_of<float>(product.addend);  // without rows if it is absent
    update(rows_of(sums), cols_of(sums),
           [&](Index r, Index c, auto put) { put(sums(r, c), sums(r, c) * factors(0, r)); });
    multiply(product);
  }

  __attribute__((noinline)) void solve(const Operand& lower, const Tile& x) const {
    if (math_.solve) return math_.solve(lower.matrix, lower.transposed, as_matrix(x));
    namespace batched = KokkosBatched;
    const auto a = view_of<const float>(lower.matrix);
    const auto run = [&](auto form) {
      batched::TeamVectorTrsm<Team, batched::Side::Left, batched::Uplo::Lower, decltype(form),
                              batched::Diag::Unit, batched::Algo::Trsm::Unblocked>::invoke(member(), 1.0F, a,
                                                                                           x);
    };
    lower.transposed ? run(batched::Trans::Transpose{}) : run(batched::Trans::NoTranspose{});
  }

  __attribute__((noinline)) void copy(const Matrix& to, const ConstMatrix& from,
                                      const View1<const std::int32_t>& picked) const {
    with_view(to, [&](const auto out) {
      with_view(from, [&](const auto in) {
        each_row(rows_of(out), [&](Index r) {
          const Index source = picked.data() ? picked(r) : r;
          across(cols_of(out), [&](Index c) { convert(out(r, c), in(source, c)); });
        });
      });
    });
  }

  /// It lies in its tile all along, and its loops take the tile's padding too.
  class Block {
   public:
    SHEAF_INLINE Block(const Arithmetic& team, const Gemm& product, const Tile& /*spare*/)
        : team_(team), values_(padded(product.out)) {
      team.multiply(product);
    }

    template <class Map>
    SHEAF_INLINE void map(const Map& of_row) const {
      team_.each_row(rows_of(values_), [&](Index r) {
        const auto of_value = of_row(r);
        team_.across(cols_of(values_), [&](int c) { values_(r, c) = of_value(c, values_(r, c)); });
      });
    }

    template <class Map>
    SHEAF_INLINE void map(const Matrix& other, const Map& of_row) const {
      const Tile others = padded(other);
      map([&](Index r) {
        return
            [&others, r, of_pair = of_row(r)](int c, float value) { return of_pair(c, value, others(r, c)); };
      });
    }

    /// Each stage takes all rows before the next starts, so that their long chains of arithmetic overlap.
    template <class Join, class Map, class Use>
    SHEAF_INLINE void reduce_rows(const Map& of_row, const Use& use) const {
      float joined[block_rows];
      team_.each_row(rows_of(values_), [&](Index r) {
        const auto term = of_row(r);
        joined[r] = team_.reduce<Join>(cols_of(values_), [&](int c) { return term(c, values_(r, c)); });
      });
      team_.each(rows_of(values_), [&](Index r) { use(r, joined[r]); });
    }

    SHEAF_INLINE void store(const Matrix& /*out*/) const {}

   private:
    SHEAF_INLINE static Tile padded(Matrix tile) {
      tile.cols = round_up(tile.cols, tile_lanes);
      return view_of<float>(tile);
    }

    const Arithmetic& team_;
    Tile values_;
  };

 private:
  const TileMath& math_;
};

}  // namespace sheaf::team_math
