#pragma once

#include "kernels/team_loops.hpp"

// A team's GEMM on a GPU's matrix cores, with its operands rounded to bf16. The header that
// SHEAF_MATRIX_CORES names defines `MatrixCores`, whose functions the lanes of one thread call together, on
// blocks of 16 x 16:
//   lanes, lane()                           how many lanes there are, and which this is
//   load(corner, stride, terms_along_rows)  an operand from scratch memory
//   multiply_add(sums, a, b)                a lane has 256 / lanes sums
//   row(i), col(i)                          where sum i lies; each even one and the next are neighbours in a
//   row

#ifdef SHEAF_MATRIX_CORES
#include SHEAF_MATRIX_CORES
#endif

// The vendor's header defines this where it compiles for a GPU that has them.
#ifdef SHEAF_HAS_MATRIX_CORES

namespace sheaf::team_product {

inline constexpr int block = 16;
/// Operands move in panels of so many lines and terms, of which each of the team's lanes takes one packet.
inline constexpr int lines = 64;
inline constexpr int terms = team_lanes * packet_size / lines;
/// One panel of the left operand and four of the right, or two of each.
inline constexpr int panels = 5;
inline constexpr int padding = 8;  // against bank conflicts

struct alignas(16) Staging {
  Bf16 panel[panels][lines * (terms + padding)];
};

/// A line is a row of the left operand, or a column of the right one.
struct Source {
  ConstMatrix matrix;
  bool terms_along_rows;
  bool is_aligned;

  SHEAF_INLINE Source(const ConstMatrix& stored, bool along_rows)
      : matrix(stored),
        terms_along_rows(along_rows),
        is_aligned((reinterpret_cast<std::uintptr_t>(stored.data) | stored.stride * size_of(stored.type)) %
                       16 ==
                   0) {}

  SHEAF_INLINE int staged_stride() const { return (terms_along_rows ? terms : lines) + padding; }
  SHEAF_INLINE int staged_at(int lane) const { return row_of(lane) * staged_stride() + col_of(lane); }
  // Where in a panel a lane's packet starts.
  SHEAF_INLINE int row_of(int lane) const {
    return terms_along_rows ? lane / (terms / packet_size) : lane / (lines / packet_size);
  }
  SHEAF_INLINE int col_of(int lane) const {
    return terms_along_rows ? lane * packet_size % terms : lane * packet_size % lines;
  }

  SHEAF_INLINE MatrixCores::Operand operand(const Bf16* panel, int line, int term) const {
    const int at = terms_along_rows ? line * staged_stride() + term : term * staged_stride() + line;
    return MatrixCores::load(panel + at, staged_stride(), terms_along_rows);
  }

  /// Zeros outside the matrix.
  SHEAF_INLINE detail::Words fetch(int lane, int first_line, int first_term) const {
    const int row = (terms_along_rows ? first_line : first_term) + row_of(lane);
    const int col = (terms_along_rows ? first_term : first_line) + col_of(lane);
    if (row >= matrix.rows || col >= matrix.cols) return {};
    if (!is_aligned || col + packet_size > matrix.cols) return fetch_singly(matrix, row, col);
    if (matrix.type == DType::bf16)
      return *reinterpret_cast<const detail::Words*>(&view_of<const Bf16>(matrix)(Index{row}, col));
    return rounded(load<Packet>(view_of<const float>(matrix), Index{row}, col));
  }

 private:
  SHEAF_INLINE static detail::Words rounded(const Packet& values) {
    detail::Words pairs;
    for (int i = 0; i < packet_size / 2; ++i)
      pairs.word[i] = bf16_pair_bits(values[2 * i], values[2 * i + 1]);
    return pairs;
  }

  __attribute__((noinline)) KOKKOS_FUNCTION static detail::Words fetch_singly(ConstMatrix from, Index row,
                                                                              int col) {
    return rounded(make_packet([&](int i) {
      return col + i >= from.cols       ? 0.0F
             : from.type == DType::bf16 ? load<float>(view_of<const Bf16>(from), row, col + i)
                                        : view_of<const float>(from)(row, col + i);
    }));
  }
};

/// A thread's sums: all rows of one panel, and its share of a panel's columns.
struct Sums {
  static constexpr int each = block * block / MatrixCores::lanes;
  static constexpr int down = lines / block;
  static constexpr int cols = 4 * lines * MatrixCores::lanes / team_lanes;
  static constexpr int across = cols / block;

  float value[down][across][each];

  /// Calls `body(two sums, their place, whether the second has one)` for those that lie in the matrix.
  template <class T, class Body>
  SHEAF_INLINE void visit(const View2<T>& matrix, int top, int left, const Body& body) {
    SHEAF_UNROLL(64)
    for (int i = 0; i < down * across * each; i += 2) {
      const int row = top + i / (across * each) * block + MatrixCores::row(i % each);
      const int col = left + i / each % across * block + MatrixCores::col(i % each);
      if (row < rows_of(matrix) && col < cols_of(matrix)) {
        body(&value[i / (across * each)][i / each % across][i % each], &matrix(Index{row}, col),
             col + 1 < cols_of(matrix));
      }
    }
  }

  template <class T>
  SHEAF_INLINE void read(const View2<const T>& from, int top, int left) {
    visit(from, top, left, [](float* sums, const T* at, bool both) {
      sums[0] = load<float>(at);
      sums[1] = both ? load<float>(at + 1) : 0.0F;
    });
  }

  template <class T>
  SHEAF_INLINE void write(const View2<T>& to, int top, int left) {
    struct alignas(2 * sizeof(T)) Pair {
      T values[2];
    };
    const bool in_pairs =
        (reinterpret_cast<std::uintptr_t>(to.data()) | to.stride(0) * sizeof(T) | cols_of(to) * sizeof(T)) %
            sizeof(Pair) ==
        0;
    visit(to, top, left, [&](const float* sums, T* at, bool both) {
      if (in_pairs) {
        *reinterpret_cast<Pair*>(at) = {static_cast<T>(sums[0]), static_cast<T>(sums[1])};
      } else {
        store(at, sums[0]);
        if (both) store(at + 1, sums[1]);
      }
    });
  }
};

/// The next panels are on their way to registers while the cores work on the staged ones.
__attribute__((noinline)) KOKKOS_FUNCTION inline void multiply(const Team& team, Staging& staged,
                                                               const Gemm& p) {
  const Source a(p.a, !p.transpose_a);
  const Source b(p.b, p.transpose_b);
  const auto inner = static_cast<int>(p.transpose_a ? p.a.rows : p.a.cols);
  const auto rows = static_cast<int>(p.out.rows);
  const auto cols = static_cast<int>(p.out.cols);
  const int a_panels = rows > lines ? 2 : 1;
  const int b_panels = 4 / a_panels;
  const int lane = team.team_rank() * MatrixCores::lanes + MatrixCores::lane();
  const int own_panel = team.team_rank() % a_panels;
  const int own_col = team.team_rank() / a_panels * Sums::cols;

  for (int top = 0; top < rows; top += a_panels * lines) {
    for (int left = 0; left < cols; left += b_panels * lines) {
      const int own_top = top + own_panel * lines;
      detail::Words next[panels];
      const auto fetch = [&](int first_term) __attribute__((always_inline)) {
        SHEAF_UNROLL(8)
        for (int i = 0; i < panels; ++i) {
          if (i >= a_panels + b_panels) break;
          next[i] = i < a_panels ? a.fetch(lane, top + i * lines, first_term)
                                 : b.fetch(lane, left + (i - a_panels) * lines, first_term);
        }
      };
      fetch(0);
      Sums sums{};
      if (p.addend) {
        p.out.type == DType::f32 ? sums.read(view_of<const float>(p.addend), own_top, left + own_col)
                                 : sums.read(view_of<const Bf16>(p.addend), own_top, left + own_col);
      }
      for (int first = 0; first < inner; first += terms) {
        SHEAF_UNROLL(8)
        for (int i = 0; i < panels; ++i) {
          const int at = i < a_panels ? a.staged_at(lane) : b.staged_at(lane);
          if (i < a_panels + b_panels) *reinterpret_cast<detail::Words*>(&staged.panel[i][at]) = next[i];
        }
        team.team_barrier();
        fetch(first + terms);
        if (own_top < rows && left + own_col < cols) {
          SHEAF_UNROLL(8)
          for (int term = 0; term < terms; term += block) {
            MatrixCores::Operand right[Sums::across];
            SHEAF_UNROLL(8)
            for (int j = 0; j < Sums::across; ++j)
              right[j] =
                  b.operand(staged.panel[a_panels + own_col / lines], own_col % lines + j * block, term);
            SHEAF_UNROLL(8)
            for (int i = 0; i < Sums::down; ++i) {
              const MatrixCores::Operand upper = a.operand(staged.panel[own_panel], i * block, term);
              SHEAF_UNROLL(8)
              for (int j = 0; j < Sums::across; ++j)
                MatrixCores::multiply_add(sums.value[i][j], upper, right[j]);
            }
          }
        }
        team.team_barrier();
      }
      p.out.type == DType::f32 ? sums.write(view_of<float>(p.out), own_top, left + own_col)
                               : sums.write(view_of<Bf16>(p.out), own_top, left + own_col);
    }
  }
  team.team_barrier();
}

}  // namespace sheaf::team_product

#endif
