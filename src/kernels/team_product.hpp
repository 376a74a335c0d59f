#pragma once

#include "kernels/team_loops.hpp"

// A team's GEMM on a GPU's matrix cores, with its operands rounded to bf16. The header that
// SHEAF_MATRIX_CORES names defines `MatrixCores`, whose functions the lanes of one thread call together, on
// blocks of 16 x 16:
//   lanes, lane()                           how many lanes there are, and which this is
//   load(corner, stride, terms_along_rows)  an operand from scratch memory
//   multiply_add(sums, a, b)                a lane has 256 / lanes sums
//   row(i), col(i)                          where sum i lies; an even one and the next are side by side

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

/// Whether rows start at whole packets. A row's last packet may then be read whole, beyond its columns.
SHEAF_INLINE bool is_in_packets(const ConstMatrix& matrix) {
  return reinterpret_cast<std::uintptr_t>(matrix.data) % (packet_size * size_of(matrix.type)) == 0 &&
         matrix.stride % packet_size == 0;
}

/// One lane's way through an operand. A line is a row of the left one, or a column of the right one.
/// It keeps to a few 32-bit values, since the sums leave few registers.
class Source {
 public:
  SHEAF_INLINE Source(const ConstMatrix& matrix, bool terms_along_rows, int lane, int first_line)
      : along_rows_(terms_along_rows),
        is_wide_(matrix.type == DType::f32),
        row_bytes_(static_cast<std::uint32_t>(matrix.stride * size_of(matrix.type))) {
    const int across = (along_rows_ ? terms : lines) / packet_size;
    const int row = lane / across;
    const int col = lane % across * packet_size;
    staged_at_ = row * staged_stride() + col;
    lines_left_ = static_cast<int>(along_rows_ ? matrix.rows - row : matrix.cols - col) - first_line;
    terms_left_ = static_cast<int>(along_rows_ ? matrix.cols - col : matrix.rows - row);
    at_ = static_cast<const char*>(matrix.data) + bytes_to(along_rows_, first_line) + bytes_to(true, row) +
          bytes_to(false, col);
  }

  /// Takes its packet of the current terms in one panel, if the matrix is of `T`. Lines outside the matrix
  /// hold anything.
  template <class T>
  SHEAF_INLINE void fetch(int panel, detail::Words& packet) const {
    if (is_wide_ != std::is_same_v<T, float>) return;
    packet = {};
    if (panel * lines >= lines_left_ || terms_left_ <= 0) return;
    const char* const at = at_ + bytes_to(along_rows_, panel * lines);
    if constexpr (std::is_same_v<T, float>) {
      const auto values = load<Packet>(reinterpret_cast<const float*>(at));
      for (int i = 0; i < packet_size / 2; ++i)
        packet.word[i] = bf16_pair_bits(values[2 * i], values[2 * i + 1]);
    } else {
      packet = *reinterpret_cast<const detail::Words*>(at);
    }
  }

  /// Terms outside the matrix become zeros.
  SHEAF_INLINE void stage(detail::Words packet, Bf16* panel) const {
    if (along_rows_ && terms_left_ < packet_size) {
      for (int i = 0; i < packet_size / 2; ++i)
        packet.word[i] &= terms_left_ > 2 * i + 1 ? ~0U : terms_left_ > 2 * i ? 0xffffU : 0U;
    }
    *reinterpret_cast<detail::Words*>(panel + staged_at_) = packet;
  }

  SHEAF_INLINE void advance() {
    at_ += bytes_to(!along_rows_, terms);
    terms_left_ -= terms;
  }

  SHEAF_INLINE MatrixCores::Operand operand(const Bf16* panel, int line, int term) const {
    return along_rows_ ? MatrixCores::load(panel + line * (terms + padding) + term, terms + padding, true)
                       : MatrixCores::load(panel + term * (lines + padding) + line, lines + padding, false);
  }

 private:
  SHEAF_INLINE int staged_stride() const { return (along_rows_ ? terms : lines) + padding; }

  SHEAF_INLINE std::uint64_t bytes_to(bool down, std::uint32_t count) const {
    return std::uint64_t{count} * (down ? row_bytes_ : is_wide_ ? 4U : 2U);
  }

  bool along_rows_;
  bool is_wide_;
  std::uint32_t row_bytes_;
  const char* at_;
  int staged_at_;
  int lines_left_;
  int terms_left_;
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

/// The next panels in bf16 are on their way to registers while the cores work on the staged ones. Those in
/// fp32 would take too many registers for that.
template <int a_panels>
SHEAF_INLINE void multiply_block(const Team& team, Staging& staged, const Gemm& p, int top, int left) {
  constexpr int used = a_panels + 4 / a_panels;
  const int lane = team.team_rank() * MatrixCores::lanes + MatrixCores::lane();
  const int own_panel = team.team_rank() % a_panels;
  const int own_col = team.team_rank() / a_panels * Sums::cols;
  Source a(p.a, !p.transpose_a, lane, top);
  Source b(p.b, p.transpose_b, lane, left);
  detail::Words next[used] = {};
  const auto fetch = [&]<class T>(T) __attribute__((always_inline)) {
    SHEAF_UNROLL(8)
    for (int i = 0; i < used; ++i) i < a_panels ? a.fetch<T>(i, next[i]) : b.fetch<T>(i - a_panels, next[i]);
  };
  top += own_panel * lines;
  left += own_col;
  const bool has_sums = top < p.out.rows && left < p.out.cols;
  Sums sums{};
  if (p.addend) {
    p.out.type == DType::f32 ? sums.read(view_of<const float>(p.addend), top, left)
                             : sums.read(view_of<const Bf16>(p.addend), top, left);
  }
  fetch(Bf16{});
  for (auto rest = static_cast<int>(p.transpose_a ? p.a.rows : p.a.cols); rest > 0; rest -= terms) {
    fetch(float{});
    SHEAF_UNROLL(8)
    for (int i = 0; i < used; ++i) (i < a_panels ? a : b).stage(next[i], staged.panel[i]);
    team.team_barrier();
    a.advance();
    b.advance();
    fetch(Bf16{});
    SHEAF_UNROLL(8)
    for (int term = 0; term < terms && has_sums; term += block) {
      MatrixCores::Operand right[Sums::across];
      SHEAF_UNROLL(8)
      for (int j = 0; j < Sums::across; ++j)
        right[j] = b.operand(staged.panel[a_panels + own_col / lines], own_col % lines + j * block, term);
      SHEAF_UNROLL(8)
      for (int i = 0; i < Sums::down; ++i) {
        const MatrixCores::Operand upper = a.operand(staged.panel[own_panel], i * block, term);
        SHEAF_UNROLL(8)
        for (int j = 0; j < Sums::across; ++j) MatrixCores::multiply_add(sums.value[i][j], upper, right[j]);
      }
    }
    team.team_barrier();
  }
  p.out.type == DType::f32 ? sums.write(view_of<float>(p.out), top, left)
                           : sums.write(view_of<Bf16>(p.out), top, left);
}

/// Both operands are `is_in_packets`.
__attribute__((noinline)) KOKKOS_FUNCTION inline void multiply(const Team& team, Staging& staged,
                                                               const Gemm& p) {
  const bool is_tall = p.out.rows > lines;
  for (int top = 0; top < p.out.rows; top += 2 * lines) {
    for (int left = 0; left < p.out.cols; left += (is_tall ? 2 : 4) * lines)
      is_tall ? multiply_block<2>(team, staged, p, top, left) : multiply_block<1>(team, staged, p, top, left);
  }
  team.team_barrier();
}

}  // namespace sheaf::team_product

#endif
