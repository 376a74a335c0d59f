#pragma once

#include <algorithm>

#include "core/arena.hpp"

#ifdef SHEAF_GPU_COMPILER
#include "kernels/team/gpu_math.hpp"
#else
#include "kernels/team/host_math.hpp"
#endif

namespace sheaf {

/// The threads that run one task, with their tiles. The whole team calls each function, and waits for it.
/// Its base has the part that differs between hosts and GPUs. Only `sweep` has an order.
///
///   share(make)                   `make()`, until the next call. A GPU keeps it out of its registers
///   each(count, body)             body(i)
///   update(rows, cols, body)      body(row, col, put), which writes only through up to three unconditional
///                                 `put(element, value)`, and does not read what it has put. A GPU can then
///                                 have many elements' loads in flight
///   sum_rows(rows, cols, f, use)  like `update`, but use(row, the sum of what `f` returns)
///   sweep(tile, upward, next)     tile(row, col) = next(row, col, what the row before got, or 0)
///   each_row(rows, body)          body(row), which may call `across`, `sum` and `once`
///   multiply(gemm)                takes any mix of types
///   multiply(gemm, factors)       before each run of `block_cols` terms, scales each row of the sums so
///                                 far by the run's row of `factors`. A host takes one run, and in place
///   solve(lower, x)               x = (1 + lower)⁻¹ · x, for a tile with zeros from its diagonal up, or its
///                                 transpose
///
/// A `Block` is a product of up to `block_rows` x `block_cols`, to work on before it is stored. Its columns
/// may run beyond the product's.
///
///   map(f)                        value = f(row)(col, value)
///   map(matrix, f)                value = f(row)(col, value, the matrix's element)
///   reduce_rows<Join>(f, use)     use(row, the joined f(row)(col, value))
///   store(out)
class TileTeam : public team_math::Arithmetic {
 public:
  SHEAF_INLINE TileTeam(const Team& member, const TileMath& math, const Matrix& tiles)
      : Arithmetic(member, math), tiles_(tiles) {}

  /// The tiles hold whatever an earlier task left.
  SHEAF_INLINE TileArena tiles() const {
    return TileArena(segment(tiles_, member().league_rank(), 0, tiles_.cols));
  }

  using Arithmetic::multiply;

  /// out = a · b, or out += a · b.
  SHEAF_INLINE void multiply(const Operand& out, const Operand& a, const Operand& b, bool add = false) const {
    multiply({a.matrix, b.matrix, out.matrix, add ? out.matrix : Matrix{}, a.transposed, b.transposed});
  }

  SHEAF_INLINE void multiply_add(const Operand& out, const Operand& a, const Operand& b) const {
    multiply(out, a, b, true);
  }

  /// a · bᵀ, plus the tile `spare` if `add`, on its way to `out`, a tile of the `operand_type`. It may
  /// overwrite `spare`.
  SHEAF_INLINE Block dots(const Matrix& out, const Matrix& a, const Matrix& b, const Tile& spare,
                          bool add = false) const {
    const Matrix addend = add ? block(as_matrix(spare), 0, out.rows, 0, out.cols) : Matrix{};
    return {*this, {a, b, out, addend, false, true}, spare};
  }

  /// Converts between the types as needed. Row `r` comes from row `picked[r]`, if that is given.
  SHEAF_INLINE void copy(const Operand& to, const Operand& from,
                         const View1<const std::int32_t>& picked = {}) const {
    Arithmetic::copy(to.matrix, from.matrix, picked);
  }

  SHEAF_INLINE void clear(const Tile& tile) const {
    update(rows_of(tile), cols_of(tile), [&](Offset r, Offset c, auto put) { put(tile(r, c), 0.0F); });
  }

 private:
  const Matrix& tiles_;  ///< a row for each team
};

/// Runs tasks on as many teams as fill the device. Which team runs a task has no effect on its result.
class TeamPool {
 public:
  /// The memory of a pool's teams.
  struct Memory {
    Matrix tiles;  ///< a row for each team
    UnmanagedView<int> taken;
  };

  TeamPool(const Device& device, const TileMath& math)
      : device_(device), math_(math), teams_(ceil_div(device.concurrency(), team_math::concurrency_each)) {}

  const Device& device() const { return device_; }
  const char* name() const { return math_.name; }
  Index teams() const { return teams_; }
  /// Memory follows this and not `exec_is_host`, since a host plans for GPUs too.
  bool is_on_gpu() const { return device_.info().is_gpu; }
  /// The type of tiles that are only a product's operands.
  DType operand_type() const { return math_.rounds && is_on_gpu() ? DType::bf16 : DType::f32; }

  /// Makes room for each team to build `Tiles(team.tiles(), arguments...)`.
  template <class Tiles, class... Arguments>
  void reserve(const Arguments&... arguments) {
    TileArena counter;
    [[maybe_unused]] const Tiles tiles(counter, arguments...);
    reserve(counter);
  }

  void reserve(const TileArena& counter) { floats_each_ = std::max(floats_each_, counter.used()); }

  Memory take_tiles(Arena& arena) const {
    return {arena.matrix(DType::f32, teams_, floats_each_), view_of(arena.take<int>(1))};
  }

  /// Calls `work(team, task)` for every task. Tasks start in order, so the longest should come first.
  template <class Work>
  void run(const char* label, Index tasks, const Memory& memory, const Work& work) const {
    if (tasks == 0) return;
    int on_host = 0;
    Memory own = memory;
    if (exec_is_host) {
      own.taken = view_of(&on_host);
    } else if (memory.taken.data()) {
      device_.fill(memory.taken.data(), 0, sizeof(int));
    }
    // Without tiles to keep, a GPU's own scheduler hands out the tasks.
    const Index teams = own.taken.data() ? std::min(teams_, tasks) : tasks;
    for_teams<team_math::Bounds>(device_, label, team_math::league_of(teams),
                                 Worker<Work>{work, math_, own, tasks});
  }

  template <class Work>
  struct Worker {
    Work work;
    TileMath math;
    Memory memory;
    Index tasks;

    KOKKOS_FUNCTION void operator()(const Team& member) const {
      const TileTeam team(member, math, memory.tiles);
      // Even a team's first task comes from the counter, since some teams may start only when others end.
      int* const taken = memory.taken.data();
      do {
        int task = member.league_rank();
        if (taken != nullptr)
          Kokkos::single(
              Kokkos::PerTeam(member), [&](int& next) { next = Kokkos::atomic_fetch_add(taken, 1); }, task);
        if (task >= tasks) return;
        work(team, task);
      } while (taken != nullptr);
    }
  };

 private:
  const Device& device_;
  TileMath math_;
  Index teams_;
  Index floats_each_ = 0;
};

}  // namespace sheaf
