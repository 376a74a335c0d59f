#pragma once

#include <cfloat>

#include "kernels/launch.hpp"
#include "kernels/tile.hpp"

#if defined(_OPENMP) && !defined(SHEAF_GPU_COMPILER)
#define SHEAF_SIMD _Pragma("omp simd")
#else
#define SHEAF_SIMD
#endif

namespace sheaf {

/// Of a team on a GPU: its threads times their vector lanes.
inline constexpr int team_lanes = 256;

/// Loops that a team shares: rows go to its threads, and columns to their vector lanes. A host team is one
/// thread, whose column loops are vectorised. The iterations of a loop must not depend on each other.
class TeamLoops {
 public:
  SHEAF_INLINE explicit TeamLoops(const Team& member) : member_(member) {}

  SHEAF_INLINE const Team& member() const { return member_; }

  // The whole team calls these four, and each ends in a barrier.

  template <class Body>
  SHEAF_INLINE void each(Index count, const Body& body) const {
    if constexpr (exec_is_host) {
      across(count, body);
    } else {
      Kokkos::parallel_for(Kokkos::TeamVectorRange(member_, static_cast<int>(count)), body);
      member_.team_barrier();
    }
  }

  template <class Body>
  SHEAF_INLINE void each_row(Index rows, const Body& body) const {
    if constexpr (exec_is_host) {
      for (Index r = 0; r < rows; ++r) body(r);
    } else {
      Kokkos::parallel_for(Kokkos::TeamThreadRange(member_, static_cast<int>(rows)), body);
      member_.team_barrier();
    }
  }

  template <class Body>
  SHEAF_INLINE void each(Index rows, Index cols, const Body& body) const {
    each_row(rows, [&](Index r) { across(cols, [&](Index c) { body(r, c); }); });
  }

  /// Like `each`, but a column's rows come in rising order, so one may depend on those before it.
  template <class Body>
  SHEAF_INLINE void sweep(Index rows, Index cols, const Body& body) const {
    if constexpr (exec_is_host) {
      each(rows, cols, body);
    } else {
      each(cols, [&](Index c) {
        for (Index r = 0; r < rows; ++r) body(r, c);
      });
    }
  }

  // The body of `each_row` calls the rest.

  template <class Body>
  SHEAF_INLINE void across(Index cols, const Body& body) const {
    if constexpr (exec_is_host) {
      const auto count = static_cast<int>(cols);  // so that masks made from a column are 32 bits wide
      SHEAF_SIMD
      for (int c = 0; c < count; ++c) body(c);
    } else {
      Kokkos::parallel_for(Kokkos::ThreadVectorRange(member_, static_cast<int>(cols)), body);
    }
  }

  template <class Body>
  SHEAF_INLINE void once(const Body& body) const {
    Kokkos::single(Kokkos::PerThread(member_), body);
  }

  template <class Term>
  SHEAF_INLINE float sum(Index cols, const Term& term) const {
    return reduce<Kokkos::Sum<float>>(cols, 0.0F, term, [](float a, float b) { return a + b; });
  }

  template <class Term>
  SHEAF_INLINE float max(Index cols, const Term& term) const {
    return reduce<Kokkos::Max<float>>(cols, -FLT_MAX, term, [](float a, float b) { return a > b ? a : b; });
  }

 private:
  template <class Reducer, class Term, class Join>
  SHEAF_INLINE float reduce(Index cols, float identity, const Term& term, const Join& join) const {
    float result = identity;
    if constexpr (exec_is_host) {
      // An OpenMP reduction would join its lanes one after the other, which costs more than a short row.
      float lanes[tile_lanes];
      across(tile_lanes, [&](int l) { lanes[l] = identity; });
      int first = 0;
      for (; first + tile_lanes <= cols; first += tile_lanes) {
        across(tile_lanes, [&](int l) { lanes[l] = join(lanes[l], term(first + l)); });
      }
      across(8, [&](int l) { lanes[l] = join(lanes[l], lanes[l + 8]); });
      across(4, [&](int l) { lanes[l] = join(lanes[l], lanes[l + 4]); });
      result = join(join(lanes[0], lanes[2]), join(lanes[1], lanes[3]));
      for (; first < cols; ++first) result = join(result, term(first));
    } else {
      Kokkos::parallel_reduce(
          Kokkos::ThreadVectorRange(member_, static_cast<int>(cols)),
          [&](int c, float& partial) { partial = join(partial, term(c)); }, Reducer(result));
    }
    return result;
  }

  const Team& member_;
};

}  // namespace sheaf
