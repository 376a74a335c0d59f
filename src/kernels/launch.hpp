#pragma once

#include <algorithm>
#include <bit>

#include "core/kokkos.hpp"
#include "kernels/packet.hpp"

namespace sheaf {

using Teams = Kokkos::TeamPolicy<Exec>;
using Team = Teams::member_type;

/// The vector lanes that work on one item together. Each runs the kernel's body, and takes every
/// `count()`-th step of a loop. A host has one lane, and gets its speed from packets.
class Lanes {
 public:
#ifdef SHEAF_GPU_COMPILER
  SHEAF_INLINE Lanes(const Team& team, int count) : team_(team), count_(count) {
    Kokkos::parallel_for(Kokkos::ThreadVectorRange(team, count), [&](int lane) { index_ = lane; });
  }

  SHEAF_INLINE int index() const { return index_; }
  SHEAF_INLINE int count() const { return count_; }

  /// Every lane gets the result.
  template <class T>
  SHEAF_INLINE T sum(T value) const {
    return reduce<Kokkos::Sum<T>>(value);
  }

  template <class T>
  SHEAF_INLINE T max(T value) const {
    return reduce<Kokkos::Max<T>>(value);
  }

  /// Calls `use(i, Σ term(j) for j < i)` for each `i < items`.
  template <class Term, class Use>
  SHEAF_INLINE void scan(int items, Term term, Use use) const {
    Kokkos::parallel_scan(Kokkos::ThreadVectorRange(team_, items), [&](int i, int& before, bool final) {
      if (final) use(i, before);
      before += term(i);
    });
  }

 private:
  template <class Reducer, class T>
  SHEAF_INLINE T reduce(T value) const {
    T result;
    Kokkos::parallel_reduce(
        Kokkos::ThreadVectorRange(team_, count_), [&](int, T& partial) { partial = value; }, Reducer(result));
    return result;
  }

  const Team& team_;
  int count_;
  int index_ = 0;
#else
  Lanes() = default;
  Lanes(const Team& /*team*/, int /*count*/) {}

  int index() const { return 0; }
  int count() const { return 1; }

  template <class T>
  T sum(T value) const {
    return value;
  }

  template <class T>
  T max(T value) const {
    return value;
  }

  template <class Term, class Use>
  void scan(int items, Term term, Use use) const {
    for (int i = 0, before = 0; i < items; before += term(i), ++i) use(i, before);
  }
#endif
};

/// The lanes for a loop of `steps` steps, so that each takes about `each` of them.
inline int lanes_for(Index steps, Index each = 4) {
  if (exec_is_host) return 1;
  const auto wanted = std::bit_ceil(static_cast<std::uint64_t>(std::max<Index>(1, steps / each)));
  return static_cast<int>(std::min<std::uint64_t>(wanted, Teams::vector_length_max()));
}

/// Calls `body(i)` for each `i < count`.
template <class Body>
void for_each(const Device& device, const char* label, Index count, const Body& body) {
  Kokkos::parallel_for(label, Range(exec_of(device), 0, count), body);
}

/// Calls `body(lanes, item)` on `lanes` lanes for each `item < items`.
template <class Body>
void for_items(const Device& device, const char* label, Index items, [[maybe_unused]] int lanes,
               const Body& body) {
#ifdef SHEAF_GPU_COMPILER
  const int per_team = 128 / lanes;
  const Teams teams(exec_of(device), static_cast<int>(ceil_div(items, per_team)), per_team, lanes);
  Kokkos::parallel_for(
      label, teams, KOKKOS_LAMBDA(const Team& team) {
        const Index item = Index{team.league_rank()} * per_team + team.team_rank();
        if (item < items) body(Lanes(team, lanes), item);
      });
#else
  for_each(device, label, items, [=](Index item) { body(Lanes(), item); });
#endif
}

/// Calls `body(row, col)` for the first column of each value of type V in a [rows, cols] matrix.
template <class V, class Body>
void for_values(const Device& device, const char* label, Index rows, Index cols, const Body& body) {
#ifdef SHEAF_GPU_COMPILER
  // A thread for each value. The division is 32 bits wide, so a huge matrix takes several launches.
  const auto per_row = static_cast<std::uint32_t>(cols / width_of<V>);
  const Index batch = (Index{1} << 31) / std::max<Index>(per_row, 1);
  for (Index first = 0; first < rows; first += batch) {
    for_each(
        device, label, std::min(batch, rows - first) * per_row, KOKKOS_LAMBDA(Index item) {
          const auto i = static_cast<std::uint32_t>(item);
          body(first + i / per_row, static_cast<Index>(i % per_row) * width_of<V>);
        });
  }
#else
  for_each(device, label, rows, [=](Index row) {
    const Body local = body;  // a copy that no store can alias, so that its fields stay in registers
    for (Index col = 0; col < cols; col += width_of<V>) local(row, col);
  });
#endif
}

}  // namespace sheaf
