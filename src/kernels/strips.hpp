#pragma once

#include "kernels/sums.hpp"

// For kernels that sum over each run of columns, and then use the sum on the same values.
//
// A GPU team takes a strip of runs at a time, and each thread keeps a few values in registers: memory is read
// once, with many loads in flight. Columns that no thread keeps are read again from the cache: those of a
// very wide run, and nearly all on a host, where a team is one thread.

namespace sheaf {

/// A team's shape.
struct StripLayout {
  int lanes = 1;
  int groups = 1;  ///< of lanes, on one run
  int slots = 1;   ///< runs side by side

  StripLayout(Index threads_per_run, int max_threads) {
    if (exec_is_host) return;
    constexpr int usual_threads = 64;
    lanes = lanes_for(threads_per_run, 1);
    groups = static_cast<int>(std::min<Index>(ceil_div(threads_per_run, lanes), max_threads / lanes));
    slots = std::max(1, usual_threads / (lanes * groups));
  }

  SHEAF_INLINE int threads() const { return lanes * groups * slots; }

  /// `Resident` threads are to fit a multiprocessor, which bounds the kernel's registers.
  template <int Resident>
  auto policy(const Device& device, Index teams, std::size_t scratch_bytes) const {
    Kokkos::TeamPolicy<Exec, Kokkos::LaunchBounds<Resident, 1>> shape(
        exec_of(device), static_cast<int>(teams), groups * slots, lanes);
    return shape.set_scratch_size(0, Kokkos::PerTeam(scratch_bytes));
  }
};

/// One thread of a team. `Count` is the number of sums that it shares for each strip.
template <class V, int Count>
class StripThread {
 public:
  SHEAF_INLINE static std::size_t scratch_bytes(const StripLayout& layout) {
    return sizeof(Sums<Count>) * 2 * layout.slots * layout.groups;
  }

  SHEAF_INLINE StripThread(const Team& team, const StripLayout& layout)
      : team_(team),
        lanes_(team, layout.lanes),
        groups_(exec_is_host ? 1 : layout.groups),
        slots_(exec_is_host ? 1 : layout.slots),
        slot_(exec_is_host ? 0 : team.team_rank() / groups_),
        group_(team.team_rank() % groups_),
        shared_(static_cast<Sums<Count>*>(team.team_shmem().get_shmem(scratch_bytes(layout)))) {}

  SHEAF_INLINE int slot() const { return slot_; }
  SHEAF_INLINE int slots() const { return slots_; }
  SHEAF_INLINE int own_column() const { return (group_ * lanes_.count() + lanes_.index()) * width_of<V>; }
  SHEAF_INLINE int column_step() const { return groups_ * lanes_.count() * width_of<V>; }

  /// The sums over the threads of this slot. The whole team calls it together.
  SHEAF_INLINE Sums<Count> sum(const Sums<Count>& own) {
    Sums<Count> total = lanes_.sum(own);
    if (groups_ == 1) return total;
    // Two halves take turns, so that one barrier is enough.
    Sums<Count>* const of_groups = shared_ + (half_ * slots_ + slot_) * groups_;
    half_ = 1 - half_;
    if (lanes_.index() == 0) of_groups[group_] = total;
    team_.team_barrier();
    total = of_groups[0];
    SHEAF_UNROLL(1)
    for (int group = 1; group < groups_; ++group) total += of_groups[group];
    return total;
  }

 private:
  const Team& team_;
  Lanes lanes_;
  int groups_;
  int slots_;
  int slot_;
  int group_;
  int half_ = 0;
  Sums<Count>* shared_;
};

/// A sum of products. A host keeps it in a vector until the end, and a GPU has no registers to spare.
template <class V>
class Dot {
 public:
  SHEAF_INLINE void add(const V& a, const V& b, bool counts = true) {
    if constexpr (std::is_same_v<Sum, V>) {
      if (counts) sum_ += a * b;
    } else {
      float sum = sum_;
      for (int i = 0; i < width_of<V>; ++i) sum += a[i] * b[i];
      sum_ = counts ? sum : sum_;
    }
  }

  SHEAF_INLINE float total() const { return sum_of(sum_); }

 private:
  using Sum = std::conditional_t<exec_is_host, V, float>;
  Sum sum_{};
};

}  // namespace sheaf
