#pragma once

#include <algorithm>

#include "core/arena.hpp"
#include "kernels/team_math.hpp"

namespace sheaf {

/// The threads that run one task, with their tiles. The whole team calls each function, and waits for it.
class TileTeam : public TeamLoops {
 public:
  SHEAF_INLINE TileTeam(const TeamMember& member, const TileMath& math, float* tiles)
      : TeamLoops(member), math_(math), tiles_(tiles) {
    if (!math.multiply) {
      stage_ = static_cast<team_math::Stage*>(member.team_shmem().get_shmem(sizeof(team_math::Stage)));
    }
  }

  /// The tiles hold whatever an earlier task left.
  SHEAF_INLINE TileArena tiles() const { return TileArena(tiles_); }

  SHEAF_INLINE void multiply(const Product& product) const {
    KOKKOS_IF_ON_HOST((if (math_.multiply) return math_.multiply(product);))
    team_math::multiply(*this, *stage_, product);
  }

  /// out = a · b, or out += a · b.
  SHEAF_INLINE void multiply(const Operand& out, const Operand& a, const Operand& b, bool add = false) const {
    multiply({a.matrix, b.matrix, out.matrix, add ? out.matrix : Matrix{}, a.transposed, b.transposed});
  }

  SHEAF_INLINE void multiply_add(const Operand& out, const Operand& a, const Operand& b) const {
    multiply(out, a, b, true);
  }

  /// x = (1 + lower)⁻¹ · x, where `lower` is a tile with zeros from its diagonal up, or the transpose of one.
  SHEAF_INLINE void solve(const Operand& lower, const Tile& x) const {
    KOKKOS_IF_ON_HOST((if (math_.solve) return math_.solve(lower, x);))
    team_math::solve(*this, lower, x);
  }

  /// Converts between the types as needed. Row `r` comes from row `picked[r]`, if that is given.
  SHEAF_INLINE void copy(const Operand& to, const Operand& from, const std::int32_t* picked = nullptr) const {
    team_math::copy(*this, to.matrix, from.matrix, picked);
  }

  SHEAF_INLINE void clear(const Tile& tile) const {
    each(tile.rows, tile.cols, [&](Index r, Index c) { tile(r, c) = 0.0F; });
  }

 private:
  const TileMath& math_;
  float* tiles_;
  team_math::Stage* stage_ = nullptr;
};

/// As many teams as fill the device. Which of them runs a task has no effect on its result.
class Crew {
 public:
  Crew(const Device& device, const TileMath& math)
      : device_(device),
        math_(math),
        teams_(exec_is_host ? device.concurrency() : ceil_div(device.concurrency(), 4 * gpu_threads)) {}

  const Device& device() const { return device_; }
  const char* name() const { return math_.name; }
  Index teams() const { return teams_; }

  /// Makes room for each team to build `Tiles(team.tiles(), shape)`.
  template <class Tiles, class Shape>
  void reserve(const Shape& shape) {
    TileArena counter;
    [[maybe_unused]] const Tiles tiles(counter, shape);
    floats_each_ = std::max(floats_each_, counter.used());
  }

  float* take_tiles(Arena& arena) const { return arena.take<float>(teams_ * floats_each_); }

  /// Calls `work(team, task)` for every task.
  template <class Work>
  void run(const char* label, Index tasks, float* tiles, const Work& work) const {
    if (tasks == 0) return;
    using Policy = Kokkos::TeamPolicy<Exec, Kokkos::LaunchBounds<gpu_threads, 2>>;
    const int lanes = exec_is_host ? 1 : Policy::vector_length_max();
    Policy policy(exec_of(device_), static_cast<int>(std::min(teams_, tasks)),
                  exec_is_host ? 1 : gpu_threads / lanes, lanes);
    if (!math_.multiply) policy.set_scratch_size(0, Kokkos::PerTeam(sizeof(team_math::Stage)));
    Index taken = 0;
    Kokkos::parallel_for(label, policy, Shift<Work>{work, math_, tiles, floats_each_, tasks, &taken});
  }

  template <class Work>
  struct Shift {
    Work work;
    TileMath math;
    float* tiles;
    Index floats_each;
    Index tasks;
    Index* taken;  ///< host threads take the next task when they are free

    KOKKOS_FUNCTION void operator()(const TeamMember& member) const {
      const TileTeam team(member, math, tiles + member.league_rank() * floats_each);
      for (Index turn = member.league_rank();; turn += member.league_size()) {
        const Index task = exec_is_host ? Kokkos::atomic_fetch_add(taken, 1) : turn;
        if (task >= tasks) return;
        work(team, task);
      }
    }
  };

 private:
  static constexpr int gpu_threads = 256;

  const Device& device_;
  TileMath math_;
  Index teams_;
  Index floats_each_ = 0;
};

}  // namespace sheaf
