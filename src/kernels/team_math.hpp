#pragma once

#include <KokkosBatched_Trsm_Decl.hpp>

#include "kernels/team_loops.hpp"

// The tile arithmetic that runs on any device. Its larger functions stay out of line, to compile quickly.

namespace sheaf::team_math {

inline constexpr int side = 64;   // of the square of outputs that a team sums at a time
inline constexpr int depth = 32;  // terms staged at a time
inline constexpr int staged_stride = exec_is_host ? side : side + 1;  // odd, for a GPU's memory banks

/// Lives in the team's fast scratch memory.
struct Stage {
  float a[depth][staged_stride];
  float b[depth][staged_stride];
  float sums[side][side];
};

/// Calls `body` with a pointer to the matrix's elements, in their own type.
template <class Body>
SHEAF_INLINE void with_elements(const Matrix& matrix, const Body& body) {
  if (matrix.type == DType::f32) {
    body(static_cast<float*>(matrix.data));
  } else {
    body(static_cast<Bf16*>(matrix.data));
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
SHEAF_INLINE void stage(const TeamLoops& team, float (*to)[staged_stride], const Matrix& from,
                        bool lines_are_rows, Index first_line, Index lines, Index first_term, Index terms) {
  const Index stride = from.stride;
  with_elements(from, [&](const auto* data) {
    if (lines_are_rows) {
      const auto* corner = data + first_line * stride + first_term;
      team.each(lines, terms,
                [&](Index i, Index k) { to[k][i] = static_cast<float>(corner[i * stride + k]); });
    } else {
      const auto* corner = data + first_term * stride + first_line;
      team.each(terms, lines,
                [&](Index k, Index i) { to[k][i] = static_cast<float>(corner[k * stride + i]); });
    }
  });
  if (lines < side) team.each(terms, side - lines, [&](Index k, Index i) { to[k][lines + i] = 0.0F; });
}

/// Adds the staged terms to the sums, a block of registers at a time.
SHEAF_INLINE void add_staged(const TeamLoops& team, Stage& staged, int rows, int cols, int terms) {
  constexpr int block_rows = 4;
  constexpr int block_cols = exec_is_host ? 16 : 4;
  constexpr int blocks_across = side / block_cols;
  // A host block's columns are one vector; on a GPU, neighbouring lanes take neighbouring columns.
  constexpr int col_step = exec_is_host ? 1 : blocks_across;
  const auto add_block = [&](Index index) {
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

__attribute__((noinline)) KOKKOS_FUNCTION inline void multiply(const TeamLoops& team, Stage& staged,
                                                               const Product& p) {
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
      with_elements(p.out, [&](auto* out) {
        using T = std::remove_pointer_t<decltype(out)>;
        const auto* addend = static_cast<const T*>(p.addend.data);
        team.each(rows, cols, [&](Index r, Index c) {
          const float added =
              addend ? static_cast<float>(addend[(row + r) * p.addend.stride + col + c]) : 0.0F;
          convert(out[(row + r) * p.out.stride + col + c], staged.sums[r][c] + added);
        });
      });
    }
  }
}

__attribute__((noinline)) KOKKOS_FUNCTION inline void solve(const TeamLoops& team, const Operand& lower,
                                                            const Tile& x) {
  namespace batched = KokkosBatched;
  using View = Kokkos::View<float**, Kokkos::LayoutStride, Exec, Kokkos::MemoryUnmanaged>;
  const View a(static_cast<float*>(lower.matrix.data),
               Kokkos::LayoutStride(x.rows, lower.matrix.stride, x.rows, 1));
  const View b(x.data, Kokkos::LayoutStride(x.rows, x.stride, x.cols, 1));
  const auto run = [&](auto form) {
    batched::TeamVectorTrsm<TeamMember, batched::Side::Left, batched::Uplo::Lower, decltype(form),
                            batched::Diag::Unit, batched::Algo::Trsm::Unblocked>::invoke(team.member(), 1.0F,
                                                                                         a, b);
  };
  if (lower.transposed) {
    run(batched::Trans::Transpose{});
  } else {
    run(batched::Trans::NoTranspose{});
  }
  team.member().team_barrier();
}

__attribute__((noinline)) KOKKOS_FUNCTION inline void copy(const TeamLoops& team, const Matrix& to,
                                                           const Matrix& from, const std::int32_t* picked) {
  const Index to_stride = to.stride;
  const Index from_stride = from.stride;
  const Index cols = to.cols;
  with_elements(to, [&](auto* out) {
    using T = std::remove_pointer_t<decltype(out)>;
    with_elements(from, [&](const auto* in) {
      team.each_row(to.rows, [&](Index r) {
        const auto* const source = in + (picked ? picked[r] : r) * from_stride;
        T* const target = out + r * to_stride;
        team.across(cols, [&](Index c) { convert(target[c], source[c]); });
      });
    });
  });
}

}  // namespace sheaf::team_math
