#pragma once

#include <KokkosBatched_Trsm_Decl.hpp>

#include "kernels/team_loops.hpp"

// The tile arithmetic that runs on any device. Its larger functions stay out of line, to compile quickly.

#ifdef SHEAF_CHECKED
#define SHEAF_UNSANITIZED __attribute__((no_sanitize("address", "undefined")))
#else
#define SHEAF_UNSANITIZED
#endif

namespace sheaf::team_math {

inline constexpr int side = 64;  // of the square block of outputs that a team sums at a time
/// Terms staged at a time.
inline constexpr int depth = exec_is_host ? 64 : 32;
inline constexpr int staged_stride = exec_is_host ? side : side + 1;  // odd, for a GPU's memory banks

/// A blocked GEMM's operands and sums. On a GPU they lie in the team's scratch memory.
struct Staging {
  float a[depth][staged_stride];
  float b[depth][staged_stride];
  float sums[side][side];
};

/// Calls `body` with a view of the matrix in its own type, const for a `ConstMatrix`.
template <class Void, class Body>
SHEAF_INLINE void with_view(const BasicMatrix<Void>& matrix, const Body& body) {
  if (matrix.type == DType::f32) {
    body(view_of<std::conditional_t<std::is_const_v<Void>, const float, float>>(matrix));
  } else {
    body(view_of<std::conditional_t<std::is_const_v<Void>, const Bf16, Bf16>>(matrix));
  }
}

template <class To, class From>
SHEAF_INLINE void convert(To& to, const From& from) {
  // By member: the vectoriser gives up on copies of whole structures.
  if constexpr (std::is_same_v<To, float>) {
    to = static_cast<float>(from);
  } else if constexpr (std::is_same_v<From, float>) {
    to.bits = Bf16(from).bits;
  } else {
    to.bits = from.bits;
  }
}

/// to[k][i] = term `first_term + k` of line `first_line + i`. A line is a row of `from` or a column.
SHEAF_INLINE void stage(const TeamLoops& team, float (*to)[staged_stride], const ConstMatrix& from,
                        bool lines_are_rows, Index first_line, Index lines, Index first_term, Index terms) {
  with_view(from, [&](const auto in) {
    if (lines_are_rows) {
      team.each(lines, terms,
                [&](Index i, Index k) { convert(to[k][i], in(first_line + i, first_term + k)); });
    } else {
      team.each(terms, lines,
                [&](Index k, Index i) { convert(to[k][i], in(first_term + k, first_line + i)); });
    }
  });
  if (lines < side) team.each(terms, side - lines, [&](Index k, Index i) { to[k][lines + i] = 0.0F; });
}

/// Adds the staged terms to the sums, a block of registers at a time.
SHEAF_INLINE void add_staged(const TeamLoops& team, Staging& staged, int rows, int cols, int terms) {
  constexpr int block_rows = 4;
  // A host needs eight vectors of sums or more to keep its multipliers busy.
  constexpr int block_cols = !exec_is_host ? 4 : has_wide_vectors ? side : 16;
  constexpr int blocks_across = side / block_cols;
  // A host block's columns are whole vectors; on a GPU, neighbouring lanes take neighbouring columns.
  constexpr int col_step = exec_is_host ? 1 : blocks_across;
  // Its few indices are bounded by constants, and sanitizing them would take most of a checked test's time.
  const auto add_block = [&](Index index) SHEAF_UNSANITIZED {
    const int row = static_cast<int>(index) / blocks_across * block_rows;
    const int col = static_cast<int>(index) % blocks_across * (exec_is_host ? block_cols : 1);
    if (col >= cols) return;
    float sums[block_rows][block_cols] = {};
    for (int k = 0; k < terms; ++k) {
      for (int i = 0; i < block_rows; ++i) {
        SHEAF_SIMD
        for (int j = 0; j < block_cols; ++j)
          sums[i][j] += staged.a[k][row + i] * staged.b[k][col + j * col_step];
      }
    }
    for (int i = 0; i < block_rows; ++i) {
      for (int j = 0; j < block_cols; ++j) staged.sums[row + i][col + j * col_step] += sums[i][j];
    }
  };
  const Index blocks = ceil_div(rows, block_rows) * blocks_across;
  if constexpr (exec_is_host) {
    team.each_row(blocks, add_block);
  } else {
    team.each(blocks, add_block);
  }
}

__attribute__((noinline)) KOKKOS_FUNCTION inline void multiply(const TeamLoops& team, Staging& staged,
                                                               const Gemm& p) {
  const Index inner = p.transpose_a ? p.a.rows : p.a.cols;
  for (Index row = 0; row < p.out.rows; row += side) {
    for (Index col = 0; col < p.out.cols; col += side) {
      const auto rows = static_cast<int>(Kokkos::min(p.out.rows - row, Index{side}));
      const auto cols = static_cast<int>(Kokkos::min(p.out.cols - col, Index{side}));
      team.each(side, side, [&](Index r, Index c) { staged.sums[r][c] = 0.0F; });
      for (Index first = 0; first < inner; first += depth) {
        const auto terms = static_cast<int>(Kokkos::min(inner - first, Index{depth}));
        stage(team, staged.a, p.a, !p.transpose_a, row, rows, first, terms);
        stage(team, staged.b, p.b, p.transpose_b, col, cols, first, terms);
        add_staged(team, staged, rows, cols, terms);
      }
      with_view(p.out, [&](const auto out) {
        const auto addend = view_of<typename decltype(out)::const_value_type>(p.addend);
        team.each(rows, cols, [&](Index r, Index c) {
          const float added = addend.data() ? static_cast<float>(addend(row + r, col + c)) : 0.0F;
          convert(out(row + r, col + c), staged.sums[r][c] + added);
        });
      });
    }
  }
}

/// Each lane takes a column through the whole substitution, in its registers.
SHEAF_INLINE void solve_by_columns(const TeamLoops& team, Staging& staged, const Operand& lower,
                                   const Tile& x) {
  const auto a = view_of<const float>(lower.matrix);
  const Index n = rows_of(x);
  // From the last row up, the transpose is lower triangular too.
  const auto row = [&](Index i) { return lower.transposed ? n - 1 - i : i; };
  team.each(side, side, [&](Index i, Index j) {
    staged.sums[i][j] = i >= n || j >= i ? 0.0F : lower.transposed ? a(row(j), row(i)) : a(i, j);
  });
  team.each(cols_of(x), [&](Index c) {
    float column[side];
    SHEAF_UNROLL(64)
    for (int i = 0; i < side; ++i) column[i] = i < n ? x(row(i), c) : 0.0F;
    SHEAF_UNROLL(64)
    for (int i = 1; i < side; ++i) {
      SHEAF_UNROLL(64)
      for (int j = 0; j < i; ++j) column[i] -= staged.sums[i][j] * column[j];
      if (i < n) x(row(i), c) = column[i];
    }
  });
}

__attribute__((noinline)) KOKKOS_FUNCTION inline void solve(const TeamLoops& team, Staging& staged,
                                                            const Operand& lower, const Tile& x) {
  static_assert(side >= chunk_rows);
  if constexpr (!exec_is_host) return solve_by_columns(team, staged, lower, x);
  namespace batched = KokkosBatched;
  const auto a = view_of<const float>(lower.matrix);
  const auto run = [&](auto form) {
    batched::TeamVectorTrsm<Team, batched::Side::Left, batched::Uplo::Lower, decltype(form),
                            batched::Diag::Unit, batched::Algo::Trsm::Unblocked>::invoke(team.member(), 1.0F,
                                                                                         a, x);
  };
  if (lower.transposed) {
    run(batched::Trans::Transpose{});
  } else {
    run(batched::Trans::NoTranspose{});
  }
  team.member().team_barrier();
}

SHEAF_INLINE bool is_in_packets(const ConstMatrix& matrix) {
  return reinterpret_cast<std::uintptr_t>(matrix.data) % 16 == 0 &&
         (matrix.cols | matrix.stride) % packet_size == 0;
}

/// Each lane has several loads in flight, which a GPU needs.
template <class Out, class In>
SHEAF_INLINE void copy_packets(const TeamLoops& team, const Out& out, const In& in,
                               const View1<const std::int32_t>& picked) {
  constexpr int batch = 4;
  const auto across = static_cast<int>(cols_of(out)) / packet_size;
  const int count = static_cast<int>(rows_of(out)) * across;
  const auto turns = static_cast<int>(ceil_div(count, batch));
  team.each(turns, [&](int turn) {
    Packet values[batch];
    for (int i = 0; i < batch; ++i) {
      const int at = Kokkos::min(turn + i * turns, count - 1);
      values[i] = load<Packet>(in, Index{picked.data() ? picked(at / across) : at / across},
                               at % across * packet_size);
    }
    for (int i = 0; i < batch; ++i) {
      const int at = turn + i * turns;
      if (at < count) store(out, at / across, at % across * packet_size, values[i]);
    }
  });
}

__attribute__((noinline)) KOKKOS_FUNCTION inline void copy(const TeamLoops& team, const Matrix& to,
                                                           const ConstMatrix& from,
                                                           const View1<const std::int32_t>& picked) {
  with_view(to, [&](const auto out) {
    with_view(from, [&](const auto in) {
      if (!exec_is_host && is_in_packets(to) && is_in_packets(from))
        return copy_packets(team, out, in, picked);
      team.each_row(rows_of(out), [&](Index r) {
        const Index source = picked.data() ? picked(r) : r;
        team.across(cols_of(out), [&](Index c) { convert(out(r, c), in(source, c)); });
      });
    });
  });
}

}  // namespace sheaf::team_math
