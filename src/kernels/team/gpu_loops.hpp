#pragma once

#include <new>

#include "kernels/launch.hpp"
#include "kernels/tile.hpp"

namespace sheaf::team_math {

/// A team's threads times their vector lanes.
inline constexpr int team_lanes = 256;
/// Two teams share a multiprocessor, since their sums take half of their registers.
using Bounds = Kokkos::LaunchBounds<team_lanes, 2>;
inline constexpr Index concurrency_each = 4 * team_lanes;

/// A team's scratch memory. Kokkos allows less than 48 KiB.
struct alignas(16) Scratch {
  char staging[40960];  ///< for one call
  char operands[128];   ///< likewise
  char shared[1024];
  int zero;
};

inline League league_of(Index teams) {
  const int lanes = lanes_for(team_lanes, 1);
  return {teams, team_lanes / lanes, lanes, sizeof(Scratch) + alignof(Scratch) - 1};
}

/// One of the team's lanes. It fits in a few registers, so functions out of line take it by value.
class Lane {
 public:
  SHEAF_INLINE explicit Lane(const Team& member)
      : scratch_(member.team_shmem().get_shmem_aligned(sizeof(Scratch), alignof(Scratch))) {
    Kokkos::parallel_for(Kokkos::TeamVectorRange(member, int{team_lanes}), [&](int i) { index_ = i; });
    if (index_ == 0) scratch().zero = 0;
    barrier();
  }

  /// The compiler cannot know that the zero is one. It would otherwise compute all that follows from the
  /// index once for the whole kernel, and spill it.
  SHEAF_INLINE int index() const {
    return static_cast<int>(static_cast<unsigned>(index_ + scratch().zero) % team_lanes);
  }
  SHEAF_INLINE Scratch& scratch() const { return *static_cast<Scratch*>(in_team_scratch(scratch_)); }
  SHEAF_INLINE void barrier() const { team_barrier(); }

  template <class T>
  SHEAF_INLINE T& staging() const {
    static_assert(sizeof(T) <= sizeof(Scratch::staging));
    return *reinterpret_cast<T*>(scratch().staging);
  }

  /// One lane builds `make()` in a part of the scratch memory.
  template <std::size_t size, class Make>
  SHEAF_INLINE const auto& build(char (&place)[size], const Make& make) const {
    using T = decltype(make());
    static_assert(sizeof(T) <= size);
    if (index_ == 0) new (place) T(make());
    barrier();
    return *reinterpret_cast<const T*>(place);
  }

 private:
  void* scratch_;
  int index_ = 0;
};

/// The loops of `TileTeam` on a GPU.
class Loops {
 public:
  SHEAF_INLINE explicit Loops(const Team& member) : lane_(member), member_(member) {}

  SHEAF_INLINE const Team& member() const { return member_; }

  template <class Make>
  SHEAF_INLINE const auto& share(const Make& make) const {
    lane_.barrier();
    return lane_.build(lane_.scratch().shared, make);
  }

  template <class Body>
  SHEAF_INLINE void each(Index count, const Body& body) const {
    SHEAF_UNROLL(1)
    for (int i = lane_.index(); i < static_cast<int>(count); i += team_lanes) body(i);
    lane_.barrier();
  }

  template <class Body>
  SHEAF_INLINE void each_row(Index rows, const Body& body) const {
    Kokkos::parallel_for(Kokkos::TeamThreadRange(member_, static_cast<int>(rows)), body);
    lane_.barrier();
  }

  template <class Body>
  SHEAF_INLINE void update(Index rows, Index cols, const Body& body) const {
    const auto term = [&](int r, int c, const auto& put) SHEAF_INLINE_LAMBDA {
      body(r, c, put);
      return 0.0F;
    };
    in_batches(0, static_cast<int>(rows), static_cast<int>(cols), term, [](int, int, float) {});
  }

  template <class Term, class Use>
  SHEAF_INLINE void sum_rows(Index rows, Index cols, const Term& term, const Use& use) const {
    auto& parts = lane_.staging<float[team_lanes][lanes_across + 1]>();
    SHEAF_UNROLL(1)
    for (int first = 0; first < static_cast<int>(rows); first += team_lanes) {
      const int end = Kokkos::min(first + team_lanes, static_cast<int>(rows));
      in_batches(first, end, static_cast<int>(cols), term,
                 [&](int r, int part, float sum) { parts[r - first][part] = sum; });
      each(end - first, [&](int r) {
        float sum = 0.0F;
        SHEAF_UNROLL(16)
        for (int part = 0; part < lanes_across; ++part) sum += parts[r][part];
        use(first + r, sum);
      });
    }
  }

  template <class Next>
  SHEAF_INLINE void sweep(const Tile& out, bool upward, const Next& next) const {
    constexpr int batch = 16;
    const auto rows = static_cast<int>(rows_of(out));
    const auto row = [&](int step) { return upward ? rows - 1 - step : step; };
    each(cols_of(out), [&](int c) {
      float value = 0.0F;
      SHEAF_UNROLL(1)
      for (int first = 0; first < rows; first += batch) {
        float values[batch];
        SHEAF_UNROLL(16)
        for (int i = 0; i < batch; ++i)
          values[i] = value = next(row(Kokkos::min(first + i, rows - 1)), c, value);
        SHEAF_UNROLL(16)
        for (int i = 0; i < batch; ++i) {
          if (first + i < rows) out(row(first + i), c) = values[i];
        }
      }
    });
  }

  template <class Body>
  SHEAF_INLINE void across(Index cols, const Body& body) const {
    Kokkos::parallel_for(Kokkos::ThreadVectorRange(member_, static_cast<int>(cols)), body);
  }

  template <class Body>
  SHEAF_INLINE void once(const Body& body) const {
    Kokkos::single(Kokkos::PerThread(member_), body);
  }

  template <class Term>
  SHEAF_INLINE float sum(Index cols, const Term& term) const {
    float result = 0.0F;
    Kokkos::parallel_reduce(
        Kokkos::ThreadVectorRange(member_, static_cast<int>(cols)),
        [&](int c, float& sum) { sum += term(c); }, result);
    return result;
  }

 protected:
  Lane lane_;

 private:
  static constexpr int lanes_across = 32;
  static constexpr int batch_rows = 4;
  static constexpr int batch_cols = 4;
  static constexpr int most_puts = 3;

  /// A lane runs the term twice for each element of a batch. The first time only the values are used, and
  /// the second time only their places, so the compiler drops the rest of either. `keep(row, part, sum)` gets
  /// each lane's part of a row's sum.
  template <class Term, class Keep>
  SHEAF_INLINE void in_batches(int first, int end, int cols, const Term& term, const Keep& keep) const {
    const int lane = lane_.index();
    SHEAF_UNROLL(1)
    for (int top = first + lane / lanes_across * batch_rows; top < end;
         top += team_lanes / lanes_across * batch_rows) {
      float sums[batch_rows] = {};
      SHEAF_UNROLL(1)
      for (int left = lane % lanes_across; left < cols; left += batch_cols * lanes_across) {
        float values[batch_rows * batch_cols][most_puts];
        const auto each_element = [&](const auto& visit) SHEAF_INLINE_LAMBDA {
          SHEAF_UNROLL(16)
          for (int i = 0; i < batch_rows * batch_cols; ++i) {
            const int r = top + i / batch_cols;
            const int c = left + i % batch_cols * lanes_across;
            visit(i, Kokkos::min(r, end - 1), Kokkos::min(c, cols - 1), (r < end) & (c < cols));
          }
        };
        each_element([&](int i, int r, int c, bool exists) SHEAF_INLINE_LAMBDA {
          int count = 0;
          const float value = term(r, c, [&](auto&, float put) { values[i][count++] = put; });
          sums[i / batch_cols] += exists ? value : 0.0F;
        });
        each_element([&](int i, int r, int c, bool exists) SHEAF_INLINE_LAMBDA {
          int count = 0;
          term(r, c, [&](auto& to, float) {
            std::remove_reference_t<decltype(to)> value;
            convert(value, values[i][count++]);
            if (exists) to = value;
          });
        });
      }
      for (int i = 0; i < batch_rows; ++i) keep(top + i, lane % lanes_across, sums[i]);
    }
    lane_.barrier();
  }

  const Team& member_;
};

}  // namespace sheaf::team_math
