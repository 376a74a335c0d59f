#pragma once

#include <algorithm>
#include <bit>

#include "kernels/packet.hpp"

// Every kernel is launched through this file. On a device that is only planned for, a launch does nothing.

namespace sheaf {

using Team = Kokkos::TeamPolicy<Exec>::member_type;

/// Calls `body(i)` for each `i < count`.
template <class Body>
void for_each(const Device& device, const char* label, Index count, const Body& body) {
  if (!device.is_absent()) Kokkos::parallel_for(label, Range(exec_of(device), 0, count), body);
}

/// `body(i, sum)` adds to a sum that stays on the device.
template <class Body>
void sum_each(const Device& device, const char* label, Index count, const Body& body, double* sum) {
  if (!device.is_absent())
    Kokkos::parallel_reduce(label, Range(exec_of(device), 0, count), body, view_of(sum));
}

struct League {
  Index teams = 0;
  int threads = 1;  ///< in a team
  int lanes = 1;    ///< of a thread
  std::size_t scratch_bytes = 0;
};

/// Calls `body(team)`. `Bounds` is an optional `Kokkos::LaunchBounds`.
template <class... Bounds, class Body>
void for_teams(const Device& device, const char* label, const League& league, const Body& body) {
  if (device.is_absent()) return;
  Kokkos::TeamPolicy<Exec, AsArgument, Bounds...> policy(exec_of(device), static_cast<int>(league.teams),
                                                         league.threads, league.lanes);
  Kokkos::parallel_for(label, policy.set_scratch_size(0, Kokkos::PerTeam(league.scratch_bytes)), body);
}

/// The vector lanes for a loop of `steps` steps, so that each takes about `each` of them. A host has one
/// lane, and gets its speed from packets.
inline int lanes_for(Index steps, Index each = 4) {
  if (exec_is_host) return 1;
  const auto wanted = std::bit_ceil(static_cast<std::uint64_t>(std::max<Index>(1, steps / each)));
  return static_cast<int>(std::min<std::uint64_t>(wanted, Kokkos::TeamPolicy<Exec>::vector_length_max()));
}

/// One thread's `ThreadVectorRange` loops. Code between them may run on every lane, so it writes no memory.
class VectorLoops {
 public:
  SHEAF_INLINE VectorLoops(const Team& team, int lanes) : team_(team), parts_(lanes) {}

  /// Calls `body(col)` for the first column of each value of type V.
  template <class V = float, class Body>
  SHEAF_INLINE void each(Index cols, const Body& body) const {
    Kokkos::parallel_for(Kokkos::ThreadVectorRange(team_, static_cast<int>(cols) / width_of<V>),
                         [&](int i) { body(i * width_of<V>); });
  }

  template <class Body>
  SHEAF_INLINE void once(const Body& body) const {
    Kokkos::single(Kokkos::PerThread(team_), body);
  }

  /// Calls `use(i, Σ term(j) for j < i)` for each `i < items`.
  template <class Term, class Use>
  SHEAF_INLINE void scan(Index items, const Term& term, const Use& use) const {
    Kokkos::parallel_scan(Kokkos::ThreadVectorRange(team_, static_cast<int>(items)),
                          [&](int i, int& before, bool final) {
                            if (final) use(i, before);
                            before += static_cast<int>(term(i));
                          });
  }

  /// A reduction is cut into this many interleaved parts, each of which keeps a whole packet until its end.
  SHEAF_INLINE int parts() const { return exec_is_host ? 1 : parts_; }

  /// Joins `part(i)` for each `i < parts()`.
  template <class Reducer, class Part>
  SHEAF_INLINE auto reduce(const Part& part) const {
    typename Reducer::value_type result;
    const Reducer reducer(result);
    Kokkos::parallel_reduce(
        Kokkos::ThreadVectorRange(team_, parts()),
        [&](int i, typename Reducer::value_type& joined) { reducer.join(joined, part(i)); }, reducer);
    return result;
  }

  /// The sum of `term(col)`, a value of type V, over the columns.
  template <class V = float, int Unroll = 2, class Term>
  SHEAF_INLINE float sum(Index cols, const Term& term) const {
    return reduce<Kokkos::Sum<float>>([&](int part) {
      V total{};
      SHEAF_UNROLL(Unroll)
      for (int c = part * width_of<V>; c < static_cast<int>(cols); c += parts() * width_of<V>)
        total += term(c);
      return sum_of(total);
    });
  }

 private:
  const Team& team_;
  int parts_;
};

/// Calls `body(loops, item)` on one thread with `lanes` vector lanes for each `item < items`.
template <class Body>
void for_items(const Device& device, const char* label, Index items, int lanes, const Body& body) {
  const int threads = exec_is_host ? 1 : std::max(1, 128 / lanes);
  for_teams(
      device, label, {ceil_div(items, threads), threads, lanes}, KOKKOS_LAMBDA(const Team& team) {
        const Index item = Index{team.league_rank()} * threads + team.team_rank();
        if (item < items) body(VectorLoops(team, lanes), item);
      });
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
