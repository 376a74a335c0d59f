#pragma once

#include <algorithm>

#include "core/arena.hpp"
#include "kernels/team_math.hpp"
#include "kernels/team_product.hpp"
#include "kernels/tiled.hpp"

namespace sheaf {

inline constexpr int staging_alignment = exec_is_host ? 64 : 16;

/// What the tiled operations have for GPT-OSS and Qwen4 alone. It has not run on a GPU, so a build for one
/// leaves it out, and refuses a model that is `cpu_only`.
inline constexpr bool has_extras = true;

/// The threads that run one task, with their tiles. The whole team calls each function, and waits for it.
class TileTeam : public TeamLoops {
 public:
  SHEAF_INLINE TileTeam(const Team& member, const TileMath& math, const View1<float>& tiles)
      : TeamLoops(member), math_(math), tiles_(tiles) {
    // A host team's scratch memory has no byte to spare, so its vectors would straddle cache lines.
    KOKKOS_IF_ON_HOST(
        (alignas(staging_alignment) static thread_local team_math::Staging own; staging_ = &own;))
    if (!exec_is_host && !math.multiply)
      staging_ = static_cast<team_math::Staging*>(
          member.team_shmem().get_shmem_aligned(sizeof *staging_, staging_alignment));
  }

  /// The tiles hold whatever an earlier task left.
  SHEAF_INLINE TileArena tiles() const { return TileArena(tiles_); }

  SHEAF_INLINE void multiply(const Gemm& product) const {
    KOKKOS_IF_ON_HOST((if (math_.multiply) return math_.multiply(product);))
#ifdef SHEAF_HAS_MATRIX_CORES
    static_assert(sizeof(team_product::Staging) <= sizeof *staging_);
    if (math_.rounds && team_product::is_in_packets(product.a) && team_product::is_in_packets(product.b))
      return team_product::multiply(member(), *reinterpret_cast<team_product::Staging*>(staging_), product);
#endif
    team_math::multiply(*this, *staging_, product);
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
    KOKKOS_IF_ON_HOST((if (math_.solve) return math_.solve(lower.matrix, lower.transposed, as_matrix(x));))
    team_math::solve(*this, *staging_, lower, x);
  }

  /// Converts between the types as needed. Row `r` comes from row `picked[r]`, if that is given.
  SHEAF_INLINE void copy(const Operand& to, const Operand& from,
                         const View1<const std::int32_t>& picked = {}) const {
    team_math::copy(*this, to.matrix, from.matrix, picked);
  }

  SHEAF_INLINE void clear(const Tile& tile) const {
    each(rows_of(tile), cols_of(tile), [&](Index r, Index c) { tile(r, c) = 0.0F; });
  }

 private:
  const TileMath& math_;
  View1<float> tiles_;
  team_math::Staging* staging_ = nullptr;
};

/// Persistent teams, as many as fill the device. Which of them runs a task has no effect on its result.
class TeamPool {
 public:
  TeamPool(const Device& device, const TileMath& math)
      : device_(device),
        math_(math),
        teams_(exec_is_host ? device.concurrency() : ceil_div(device.concurrency(), 4 * team_lanes)) {}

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

  /// A row of memory for each team.
  Tile take_tiles(Arena& arena) const {
    return view_of(arena.take<float>(teams_ * floats_each_), teams_, floats_each_);
  }

  /// Calls `work(team, task)` for every task.
  template <class Work>
  void run(const char* label, Index tasks, const Tile& tiles, const Work& work) const {
    if (tasks == 0) return;
    const int lanes = lanes_for(team_lanes, 1);
    const League league{
        std::min(teams_, tasks), exec_is_host ? 1 : team_lanes / lanes, lanes,
        exec_is_host || math_.multiply ? 0 : sizeof(team_math::Staging) + staging_alignment - 1};
    Index taken = 0;
    for_teams<Kokkos::LaunchBounds<team_lanes, 2>>(device_, label, league,
                                                   Worker<Work>{work, math_, tiles, tasks, &taken});
  }

  template <class Work>
  struct Worker {
    Work work;
    TileMath math;
    Tile tiles;
    Index tasks;
    Index* taken;  ///< host threads take the next task when they are free

    KOKKOS_FUNCTION void operator()(const Team& member) const {
      const TileTeam team(
          member, math,
          tiles.data() ? segment(tiles, member.league_rank(), 0, cols_of(tiles)) : View1<float>());
      for (Index turn = member.league_rank();; turn += member.league_size()) {
        const Index task = exec_is_host ? Kokkos::atomic_fetch_add(taken, 1) : turn;
        if (task >= tasks) return;
        work(team, task);
      }
    }
  };

 private:
  const Device& device_;
  TileMath math_;
  Index teams_;
  Index floats_each_ = 0;
};

}  // namespace sheaf
