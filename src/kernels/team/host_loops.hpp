#pragma once

#include "kernels/launch.hpp"
#include "kernels/tile.hpp"

#ifdef _OPENMP
#define SHEAF_SIMD _Pragma("omp simd")
#else
#define SHEAF_SIMD
#endif

namespace sheaf::team_math {

inline constexpr Index concurrency_each = 1;
using Bounds = Kokkos::LaunchBounds<>;

/// Its scratch memory would have no byte to spare, so vectors there would straddle cache lines.
inline League league_of(Index teams) { return {teams}; }

/// The loops of `TileTeam` on a host, where a team is one thread and its column loops are vectorised.
class Loops {
 public:
  SHEAF_INLINE explicit Loops(const Team& member) : member_(member) {}

  SHEAF_INLINE const Team& member() const { return member_; }

  template <class Make>
  SHEAF_INLINE auto share(const Make& make) const {
    return make();
  }

  template <class Body>
  SHEAF_INLINE void each(Index count, const Body& body) const {
    across(count, body);
  }

  template <class Body>
  SHEAF_INLINE void each_row(Index rows, const Body& body) const {
    for (Index r = 0; r < rows; ++r) body(r);
  }

  template <class Body>
  SHEAF_INLINE void update(Index rows, Index cols, const Body& body) const {
    each_row(rows, [&](Index r) { across(cols, [&](int c) { body(r, c, Store{}); }); });
  }

  template <class Term, class Use>
  SHEAF_INLINE void sum_rows(Index rows, Index cols, const Term& term, const Use& use) const {
    // Each stage takes many rows before the next starts, so that their long chains of arithmetic overlap.
    constexpr Index rows_at_once = 16;
    constexpr Index cols_at_once = 256;
    for (Index top = 0; top < rows; top += rows_at_once) {
      const Index height = std::min(rows - top, rows_at_once);
      alignas(64) float terms[rows_at_once][cols_at_once];
      float sums[rows_at_once] = {};
      for (Index left = 0; left < cols; left += cols_at_once) {
        const Index width = std::min(cols - left, cols_at_once);
        update(height, width,
               [&](Index r, Index c, Store put) { terms[r][c] = term(top + r, left + c, put); });
        each_row(height, [&](Index r) { sums[r] += sum(width, [&](int c) { return terms[r][c]; }); });
      }
      each(height, [&](Index r) { use(top + r, sums[r]); });
    }
  }

  template <class Next>
  SHEAF_INLINE void sweep(const Tile& out, bool upward, const Next& next) const {
    const auto row = [&](Index step) { return upward ? rows_of(out) - 1 - step : step; };
    if (rows_of(out) > 0) across(cols_of(out), [&](int c) { out(row(0), c) = next(row(0), c, 0.0F); });
    for (Index i = 1; i < rows_of(out); ++i)
      across(cols_of(out), [&](int c) { out(row(i), c) = next(row(i), c, out(row(i - 1), c)); });
  }

  template <class Body>
  SHEAF_INLINE void across(Index cols, const Body& body) const {
    const auto count = static_cast<int>(cols);  // so that masks made from a column are 32 bits wide
    SHEAF_SIMD
    for (int c = 0; c < count; ++c) body(c);
  }

  template <class Body>
  SHEAF_INLINE void once(const Body& body) const {
    body();
  }

  template <class Term>
  SHEAF_INLINE float sum(Index cols, const Term& term) const {
    return reduce<JoinSum>(cols, term);
  }

  /// An OpenMP reduction would join its lanes one after the other, which costs more than a short row.
  template <class Join, class Term>
  SHEAF_INLINE float reduce(Index cols, const Term& term) const {
    const Join join;
    float lanes[tile_lanes];
    across(tile_lanes, [&](int l) { lanes[l] = Join::identity; });
    int first = 0;
    for (; first + tile_lanes <= cols; first += tile_lanes) {
      across(tile_lanes, [&](int l) { lanes[l] = join(lanes[l], term(first + l)); });
    }
    across(8, [&](int l) { lanes[l] = join(lanes[l], lanes[l + 8]); });
    across(4, [&](int l) { lanes[l] = join(lanes[l], lanes[l + 4]); });
    float result = join(join(lanes[0], lanes[2]), join(lanes[1], lanes[3]));
    for (; first < cols; ++first) result = join(result, term(first));
    return result;
  }

 private:
  struct Store {
    template <class T>
    SHEAF_INLINE void operator()(T& to, float value) const {
      convert(to, value);
    }
  };

  const Team& member_;
};

}  // namespace sheaf::team_math
