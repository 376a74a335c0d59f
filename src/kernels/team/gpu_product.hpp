#pragma once

#include "kernels/team/gpu_loops.hpp"

// A block of a GEMM in the registers of a GPU's team. The header that SHEAF_MATRIX_CORES names defines
// `MatrixCores`, whose functions the lanes of one thread call together, on squares of 16 x 16:
//   lanes, rows_each                        a lane has `rows_each` x 4 sums, and four lanes share a row
//   row(lane, r), col(lane, c)              where they lie; an even `c` and the next are side by side
//   sharer(lane)                            which of the four it is
//   load(lane, corner, stride, ...)         a bf16 operand from scratch memory
//   multiply_add(sums, a, b)
//   start_copy(to, from, exists)            a packet of bf16 to scratch memory, or zeros
//   finish_copies(four of those)

#ifdef SHEAF_MATRIX_CORES
#include SHEAF_MATRIX_CORES
#endif

namespace sheaf::team_math {

// The vendor's header defines this where it compiles for a GPU that has them.
#ifndef SHEAF_HAS_MATRIX_CORES
/// Only the places of the sums, for plain loops.
struct MatrixCores {
  static constexpr int lanes = 64;
  static constexpr int rows_each = 1;

  SHEAF_INLINE static int row(int lane, int /*r*/) { return lane / 4; }
  SHEAF_INLINE static int col(int lane, int c) { return sharer(lane) * 4 + c; }
  SHEAF_INLINE static int sharer(int lane) { return lane % 4; }
};
#endif

inline constexpr int square = 16;
/// Of a block. A line is a row of the left operand, or a column of the right one.
inline constexpr int lines = 128;
/// Staged at a time: two packets of each operand for each lane.
inline constexpr int terms = 2 * team_lanes * packet_size / lines;
inline constexpr int padding = 8;  // against bank conflicts

union alignas(16) Staging {
  Bf16 rounded[2][2][lines * (terms + padding)];  ///< two stages of both operands, each as it is stored
  float exact[2][terms][lines + padding / 2];
  detail::Words results[lines][lines / packet_size + 1];
  float row_parts[lines][17];
};

/// A matrix in few registers.
struct Stored {
  char* data;
  int rows;
  int cols;
  std::uint32_t row_bytes;
  bool is_wide;

  SHEAF_INLINE explicit Stored(const Matrix& matrix)
      : data(static_cast<char*>(matrix.data)),
        rows(static_cast<int>(matrix.rows)),
        cols(static_cast<int>(matrix.cols)),
        row_bytes(static_cast<std::uint32_t>(matrix.stride * size_of(matrix.type))),
        is_wide(matrix.type == DType::f32) {}

  SHEAF_INLINE char* at(std::uint32_t row, std::uint32_t col) const {
    return in_device_memory(data) + std::uint64_t{row} * row_bytes + (col << (is_wide ? 2 : 1));
  }

  /// Whether rows start at multiples of so many elements. A row's last group may then be read whole.
  SHEAF_INLINE bool is_in_groups(std::uint32_t count) const {
    return ((reinterpret_cast<std::uintptr_t>(data) | row_bytes) & ((count << (is_wide ? 2 : 1)) - 1)) == 0;
  }

  SHEAF_INLINE bool is_in_pairs() const { return is_in_groups(2) && cols % 2 == 0; }
};

/// One lane's way through an operand. `along_rows` says whether a line's terms are a row of the matrix.
class Source {
 public:
  SHEAF_INLINE Source(const Stored& matrix, bool along_rows, int lane, int first_line, int first_term)
      : rest_(matrix), along_rows_(along_rows), row_(lane / across()), col_(lane % across() * packet_size) {
    skip(row_ + (along_rows ? first_line : first_term), col_ + (along_rows ? first_term : first_line));
  }

  SHEAF_INLINE void advance() { along_rows_ ? skip(0, terms) : skip(terms, 0); }

  /// A packet as it came from memory, so that nothing waits for it yet.
  struct Fetched {
    detail::Words words[2];
  };

  SHEAF_INLINE Fetched fetch(int half) const {
    Fetched packet{};
    if (count(half) == 0) return packet;
    const char* const from = rest_.at(half * row_step(), 0);
    if (rest_.is_in_groups(packet_size)) {
      packet.words[0] = reinterpret_cast<const detail::Words*>(from)[0];
      if (rest_.is_wide) packet.words[1] = reinterpret_cast<const detail::Words*>(from)[1];
      return packet;
    }
    SHEAF_UNROLL(8)
    for (int i = 0; i < packet_size; ++i) {
      if (i >= count(half)) break;
      if (rest_.is_wide) {
        packet.words[i / 4].word[i % 4] = reinterpret_cast<const std::uint32_t*>(from)[i];
      } else {
        packet.words[0].word[i / 2] |= std::uint32_t{reinterpret_cast<const Bf16*>(from)[i].bits}
                                       << (i % 2 * 16);
      }
    }
    return packet;
  }

  SHEAF_INLINE void stage(const Fetched& packet, int half, Bf16* panel) const {
    store(place(half, panel), values(packet, half));
  }

  SHEAF_INLINE void stage(const Fetched& packet, int half, float (*panel)[lines + padding / 2]) const {
    const Packet staged = values(packet, half);
    const int row = row_ + half * row_step();
    if (!along_rows_) return store(&panel[row][col_], staged);
    for (int i = 0; i < packet_size; ++i) panel[col_ + i][row] = staged[i];
  }

#ifdef SHEAF_HAS_MATRIX_CORES
  /// For bf16 in whole packets.
  SHEAF_INLINE MatrixCores::Copy start_copy(int half, Bf16* panel) const {
    return MatrixCores::start_copy(place(half, panel), rest_.at(half * row_step(), 0),
                                   (rest_.rows > half * row_step()) & (rest_.cols > 0));
  }

  SHEAF_INLINE MatrixCores::Operand operand(int lane, const Bf16* panel, int line, int term,
                                            bool is_right) const {
    return MatrixCores::load(lane, panel + (along_rows_ ? line * stride() + term : term * stride() + line),
                             stride(), along_rows_, is_right);
  }
#endif

 private:
  SHEAF_INLINE int across() const { return (along_rows_ ? terms : lines) / packet_size; }
  SHEAF_INLINE int row_step() const { return along_rows_ ? lines / 2 : terms / 2; }
  SHEAF_INLINE int stride() const { return (along_rows_ ? terms : lines) + padding; }
  SHEAF_INLINE Bf16* place(int half, Bf16* panel) const {
    return panel + (row_ + half * row_step()) * stride() + col_;
  }

  SHEAF_INLINE void skip(int rows, int cols) {
    rest_.data = rest_.at(rows, cols);
    rest_.rows -= rows;
    rest_.cols -= cols;
  }

  /// The packet's elements that lie in the matrix. The others count as zeros.
  SHEAF_INLINE int count(int half) const {
    return rest_.rows > half * row_step() ? Kokkos::clamp(rest_.cols, 0, int{packet_size}) : 0;
  }

  SHEAF_INLINE Packet values(const Fetched& packet, int half) const {
    return make_packet([&](int i) {
      const std::uint32_t pair = packet.words[0].word[i / 2];
      const std::uint32_t bits = rest_.is_wide ? packet.words[i / 4].word[i % 4]
                                 : i % 2 == 0  ? pair << 16
                                               : pair & 0xffff0000U;
      return i < count(half) ? bits_as<float>(bits) : 0.0F;
    });
  }

  Stored rest_;  ///< from the lane's current packet on
  bool along_rows_;
  int row_;
  int col_;
};

/// How a product's terms are added up.
enum class Method : std::uint8_t {
  streamed,  ///< on matrix cores, while the next terms are copied; for bf16 in whole packets
  rounded,   ///< on matrix cores, from any operands
  exact,     ///< in fp32
};

/// A lane's part of a block of `lines` x `lines` sums. A thread has two columns of squares, and of those
/// every `threads_down`-th row, so that a half block still has work for the threads of every scheduler.
class Sums {
 public:
  /// The block starts at this row and column of a product of these extents.
  SHEAF_INLINE Sums(const Lane& lane, int top, int left, int rows, int cols)
      : staged_(lane.staging<Staging>()),
        lane_(lane.index()),
        top_(top),
        left_(left),
        rows_(rows),
        cols_(cols) {}

  /// Adds at most so many terms from `first` on: a multiple of `terms`, or all that are left.
  template <Method method>
  SHEAF_INLINE void add(Stored left, bool a_along_rows, Stored right, bool b_along_rows, int first,
                        int most) {
    if constexpr (method == Method::streamed) left.is_wide = right.is_wide = false;
    Source a(left, a_along_rows, lane_, top_, first);
    Source b(right, b_along_rows, lane_, left_, first);
    const int inner = Kokkos::min((a_along_rows ? left.cols : left.rows) - first, most);
    if constexpr (method == Method::streamed) {
      stream(a, b, inner);
    } else {
      SHEAF_UNROLL(1)
      for (int rest = inner; rest > 0; rest -= terms) {
        const Source::Fetched packets[] = {a.fetch(0), a.fetch(1), b.fetch(0), b.fetch(1)};
        SHEAF_UNROLL(4)
        for (int i = 0; i < 4; ++i) {
          const Source& source = i < 2 ? a : b;
          method == Method::exact ? source.stage(packets[i], i % 2, staged_.exact[i / 2])
                                  : source.stage(packets[i], i % 2, staged_.rounded[0][i / 2]);
        }
        team_barrier();
        method == Method::exact ? add_exactly() : add_on_cores(a, b, staged_.rounded[0]);
        team_barrier();
        a.advance();
        b.advance();
      }
    }
  }

  /// value = of_row(row)(col, value). Values outside the product are never stored, so they may be anything.
  template <class Map>
  SHEAF_INLINE void map(const Map& of_row) {
    each_row([&](int row, auto& values) {
      const auto of_value = of_row(Kokkos::min(row, rows_ - 1));
      SHEAF_UNROLL(8)
      for (int c = 0; c < cols_each; ++c) values(c) = of_value(col(c), values(c));
    });
  }

  /// value = of_row(row)(col, value, the matrix's element). `in_pairs` if its rows are whole, aligned pairs.
  template <bool in_pairs, class Map>
  SHEAF_INLINE void map(const Stored& other, const Map& of_row) {
    each_pair(
        other,
        [&]<class T>(int row, int col, float& first, float& second, T* at) {
          const Pair<T> pair =
              in_pairs ? *reinterpret_cast<const Pair<T>*>(at) : Pair<T>{{at[0], at[col + 1 < cols_]}};
          const auto of_pair = of_row(row);
          first = of_pair(col, first, static_cast<float>(pair.value[0]));
          second = of_pair(col + 1, second, static_cast<float>(pair.value[1]));
        },
        false);
  }

  SHEAF_INLINE void store(const Stored& to) {
    if (!to.is_wide && to.is_in_groups(packet_size) && to.cols % packet_size == 0) return store_packets(to);
    to.is_in_pairs() ? store_pairs<true>(to) : store_pairs<false>(to);
  }

  /// In bf16 a lane's pairs would fill only parts of the cache's sectors, so they go through scratch memory.
  SHEAF_INLINE void store_packets(const Stored to) {
    constexpr int packets = lines / packet_size;
    each_row([&](int row, auto& values) {
      SHEAF_UNROLL(4)
      for (int c = 0; c < cols_each; c += 2) {
        const unsigned at = col(c) - left_;
        staged_.results[row - top_][at / packet_size].word[at % packet_size / 2] =
            bf16_pair_bits(values(c), values(c + 1));
      }
    });
    team_barrier();
    const int col = lane_ % packets * packet_size;
    SHEAF_UNROLL(8)
    for (int step = 0; step < lines; step += team_lanes / packets) {
      const int row = step + lane_ / packets;
      if (top_ + row < to.rows && left_ + col < to.cols)
        *reinterpret_cast<detail::Words*>(to.at(top_ + row, left_ + col)) =
            staged_.results[row][lane_ % packets];
    }
    team_barrier();
  }

  template <bool in_pairs>
  SHEAF_INLINE void store_pairs(const Stored& to) {
    each_pair(
        to,
        [&]<class T>(int, int col, float first, float second, T* at) {
          if constexpr (!in_pairs) {
            convert(at[0], first);
            if (col + 1 < cols_) convert(at[1], second);
          } else {
            *reinterpret_cast<Pair<T>*>(at) = {{static_cast<T>(first), static_cast<T>(second)}};
          }
        },
        true);
  }

  /// Calls `use(row, the joined of_row(row)(col, value))` on one lane for each row.
  template <class Join, class Map, class Use>
  SHEAF_INLINE void reduce_rows(const Map& of_row, const Use& use) {
    const Join join;
    each_row([&](int row, auto& values) {
      const auto term = of_row(Kokkos::min(row, rows_ - 1));
      float part = Join::identity;
      SHEAF_UNROLL(8)
      for (int c = 0; c < cols_each; ++c) part = join(part, term(col(c), values(c)));
      staged_.row_parts[row - top_][thread() / threads_down * 4 + MatrixCores::sharer(own_lane())] = part;
    });
    team_barrier();
    if (lane_ < lines && top_ + lane_ < rows_) {
      float total = Join::identity;
      for (int i = 0; i < 4 * threads_across; ++i) total = join(total, staged_.row_parts[lane_][i]);
      use(top_ + lane_, total);
    }
    team_barrier();
  }

 private:
  static constexpr int across = 2;
  static constexpr int threads_across = lines / (across * square);
  static constexpr int threads_down = team_lanes / MatrixCores::lanes / threads_across;
  static constexpr int down = lines / square / threads_down;
  static constexpr int rows_each = down * MatrixCores::rows_each;
  static constexpr int cols_each = across * 4;

  template <class T>
  struct alignas(2 * sizeof(T)) Pair {
    T value[2];
  };

  SHEAF_INLINE int thread() const { return static_cast<unsigned>(lane_) / MatrixCores::lanes; }
  SHEAF_INLINE int own_lane() const { return static_cast<unsigned>(lane_) % MatrixCores::lanes; }
  // Within the block.
  SHEAF_INLINE int square_top(int i) const { return (i * threads_down + thread() % threads_down) * square; }
  SHEAF_INLINE int square_left(int j) const { return (thread() / threads_down * across + j) * square; }
  // Within the product.
  SHEAF_INLINE int row(int r) const {
    return top_ + square_top(r / MatrixCores::rows_each) +
           MatrixCores::row(own_lane(), r % MatrixCores::rows_each);
  }
  SHEAF_INLINE int col(int c) const {
    return left_ + square_left(c / 4) + MatrixCores::col(own_lane(), c % 4);
  }
  SHEAF_INLINE float& value(int r, int c) {
    return value_[r / MatrixCores::rows_each][c / 4][r % MatrixCores::rows_each][c % 4];
  }

  SHEAF_INLINE bool has_cols() const { return left_ + square_left(0) < cols_; }
  SHEAF_INLINE bool has_lower_half() const { return top_ + lines / 2 < rows_; }

  template <class Body>
  SHEAF_INLINE void each_row(const Body& body) {
    SHEAF_UNROLL(8)
    for (int r = 0; r < rows_each; ++r) {
      const auto values = [&](int c) -> float& { return value(r, c); };
      body(row(r), values);
    }
  }

  /// Calls `body(row, col, two values, their place)`. Pairs outside the
  /// product are left out if `inside_only`, and otherwise get the nearest place, so that no load is behind a
  /// branch.
  template <class Body>
  SHEAF_INLINE void each_pair(const Stored matrix, const Body& body, bool inside_only) {
    const auto run = [&]<class T>(T) SHEAF_INLINE_LAMBDA {
      SHEAF_UNROLL(8)
      for (int r = 0; r < rows_each; ++r) {
        if (r == rows_each / 2 && !has_lower_half()) break;
        const int near_row = inside_only ? row(r) : Kokkos::min(row(r), rows_ - 1);
        T* const line = reinterpret_cast<T*>(matrix.at(near_row, 0));
        SHEAF_UNROLL(4)
        for (int c = 0; c < cols_each; c += 2) {
          const int near_col = inside_only ? col(c) : Kokkos::min(col(c), (cols_ - 1) & ~1);
          if (!inside_only || (row(r) < rows_ && col(c) < cols_))
            body(near_row, near_col, value(r, c), value(r, c + 1), line + near_col);
        }
      }
    };
    if (has_cols()) matrix.is_wide ? run(float{}) : run(Bf16{});
  }

  SHEAF_INLINE void add_exactly() {
    const auto add_rows = [&](int count) SHEAF_INLINE_LAMBDA {
      SHEAF_UNROLL(4)
      for (int k = 0; k < terms; ++k) {
        Pair<float> right[cols_each / 2];
        SHEAF_UNROLL(4)
        for (int c = 0; c < cols_each; c += 2)
          right[c / 2] = *reinterpret_cast<const Pair<float>*>(&staged_.exact[1][k][col(c) - left_]);
        SHEAF_UNROLL(8)
        for (int r = 0; r < count; ++r) {
          const float left = staged_.exact[0][k][row(r) - top_];
          SHEAF_UNROLL(8)
          for (int c = 0; c < cols_each; ++c) value(r, c) += left * right[c / 2].value[c % 2];
        }
      }
    };
    if (has_cols()) has_lower_half() ? add_rows(rows_each) : add_rows(rows_each / 2);
  }

  using Panels = Bf16[2][lines * (terms + padding)];

#ifdef SHEAF_HAS_MATRIX_CORES
  SHEAF_INLINE void add_on_cores(const Source& a, const Source& b, const Panels& panels) {
    const auto add_rows = [&](int count) SHEAF_INLINE_LAMBDA {
      SHEAF_UNROLL(2)
      for (int term = 0; term < terms; term += square) {
        MatrixCores::Operand right[across];
        SHEAF_UNROLL(2)
        for (int j = 0; j < across; ++j)
          right[j] = b.operand(own_lane(), panels[1], square_left(j), term, true);
        SHEAF_UNROLL(8)
        for (int i = 0; i < count; ++i) {
          const MatrixCores::Operand left = a.operand(own_lane(), panels[0], square_top(i), term, false);
          SHEAF_UNROLL(2)
          for (int j = 0; j < across; ++j) MatrixCores::multiply_add(value_[i][j], left, right[j]);
        }
      }
    };
    if (has_cols()) has_lower_half() ? add_rows(down) : add_rows(down / 2);
  }

  SHEAF_INLINE void stream(Source& a, Source& b, int inner) {
    MatrixCores::Copy copies[4];
    const auto start = [&](Panels& panels) SHEAF_INLINE_LAMBDA {
      SHEAF_UNROLL(4)
      for (int i = 0; i < 4; ++i) copies[i] = (i < 2 ? a : b).start_copy(i % 2, panels[i / 2]);
      a.advance();
      b.advance();
    };
    if (inner > 0) start(staged_.rounded[0]);
    SHEAF_UNROLL(1)
    for (int rest = inner, stage = 0; rest > 0; rest -= terms, stage ^= 1) {
      MatrixCores::finish_copies(copies);
      team_barrier();
      if (rest > terms) start(staged_.rounded[stage ^ 1]);
      add_on_cores(a, b, staged_.rounded[stage]);
    }
    team_barrier();
  }
#else
  // Never chosen.
  SHEAF_INLINE void add_on_cores(const Source& /*a*/, const Source& /*b*/, const Panels& /*panels*/) {}
  SHEAF_INLINE void stream(Source& /*a*/, Source& /*b*/, int /*inner*/) {}
#endif

  Staging& staged_;
  int lane_;
  int top_;
  int left_;
  int rows_;
  int cols_;
  float value_[down][across][MatrixCores::rows_each][4] = {};
};

}  // namespace sheaf::team_math
