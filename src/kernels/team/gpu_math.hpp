#pragma once

#include <climits>

#include "kernels/team/gpu_product.hpp"
#include "kernels/tiled.hpp"

// The tile arithmetic of a GPU's team. Its larger functions stay out of line, where they have the registers
// to themselves, and find their operands in scratch memory.

#define SHEAF_OUT_OF_LINE __attribute__((noinline)) KOKKOS_FUNCTION

namespace sheaf::team_math {

struct Product {
  Stored a;
  Stored b;
  Stored out;
  Stored addend;
  Tile factors;  ///< may be absent
  bool a_along_rows;
  bool b_along_rows;
  Method method;

  SHEAF_INLINE Product(const Gemm& gemm, const Tile& row_factors, bool rounds)
      : a(gemm.a),
        b(gemm.b),
        out(gemm.out),
        addend(gemm.addend),
        factors(row_factors),
        a_along_rows(!gemm.transpose_a),
        b_along_rows(gemm.transpose_b),
        method(!rounds ? Method::exact
               : streams(a, a_along_rows) && streams(b, b_along_rows) && (a_along_rows || !b_along_rows)
                   ? Method::streamed
                   : Method::rounded) {}

  /// Lines beyond the matrix do no harm, but terms would.
  SHEAF_INLINE static bool streams(const Stored& operand, bool along_rows) {
    return !operand.is_wide && operand.is_in_groups(packet_size) &&
           (!along_rows || operand.cols % packet_size == 0);
  }
};

template <bool in_pairs>
SHEAF_INLINE void add_addend(Sums& sums, const Stored& addend) {
  if (addend.data)
    sums.map<in_pairs>(addend, [](int) { return [](int, float sum, float added) { return sum + added; }; });
}

/// The streamed method is compiled for each way that the operands lie.
template <Method method, bool a_along_rows = false, bool b_along_rows = false>
SHEAF_OUT_OF_LINE void multiply_blocks(Lane lane) {
  const auto& p = *reinterpret_cast<const Product*>(lane.scratch().operands);
  SHEAF_UNROLL(1)
  for (int top = 0; top < p.out.rows; top += lines) {
    SHEAF_UNROLL(1)
    for (int left = 0; left < p.out.cols; left += lines) {
      Sums sums(lane, top, left, p.out.rows, p.out.cols);
      p.addend.is_in_pairs() ? add_addend<true>(sums, p.addend) : add_addend<false>(sums, p.addend);
      SHEAF_UNROLL(1)
      for (int run = 0; run < Kokkos::max(p.factors.rows, 1); ++run) {
        if (p.factors.rows > 0)
          sums.map([&](int row) {
            return [factor = p.factors(run, row)](int, float sum) { return factor * sum; };
          });
        sums.add<method>(p.a, method == Method::streamed ? a_along_rows : p.a_along_rows, p.b,
                         method == Method::streamed ? b_along_rows : p.b_along_rows, run * lines,
                         p.factors.rows > 0 ? lines : INT_MAX);
      }
      sums.store(p.out);
    }
  }
  lane.barrier();
}

struct Triangle {
  Tile lower;
  Tile x;
  bool transposed;

  /// From the last row up, the transpose is lower triangular too.
  SHEAF_INLINE int row(int i) const {
    return transposed ? Kokkos::max(x.rows - 1 - i, 0) : Kokkos::min(i, x.rows - 1);
  }
};

/// Each lane takes a column through the substitution, `square` rows at a time.
SHEAF_OUT_OF_LINE inline void solve_columns(Lane lane) {
  constexpr int side = chunk_rows;
  constexpr int cols_at_once = 128;
  struct alignas(16) Staged {
    float factors[side][side];  ///< transposed
    float solved[side - square][cols_at_once];
  };
  auto& [factors, solved] = lane.staging<Staged>();
  const Triangle t = *reinterpret_cast<const Triangle*>(lane.scratch().operands);
  const int own = lane.index();
  SHEAF_UNROLL(16)
  for (int turn = 0; turn < side * side / team_lanes; ++turn) {
    const int i = own % side;
    const int j = own / side + turn * (team_lanes / side);
    factors[j][i] = t.transposed ? t.lower(t.row(j), t.row(i)) : t.lower(t.row(i), t.row(j));
  }
  lane.barrier();
  SHEAF_UNROLL(1)
  for (int c = own; c < t.x.cols && own < cols_at_once; c += cols_at_once) {
    float next[square];
    SHEAF_UNROLL(16)
    for (int i = 0; i < square; ++i) next[i] = t.x(t.row(i), c);
    SHEAF_UNROLL(1)
    for (int top = 0; top < t.x.rows; top += square) {
      float column[square];
      SHEAF_UNROLL(16)
      for (int i = 0; i < square; ++i) {
        column[i] = next[i];
        next[i] = t.x(t.row(top + square + i), c);
      }
      const auto subtract = [&](int j, float value, int from) SHEAF_INLINE_LAMBDA {
        const auto of_rows = *reinterpret_cast<const Elements<square, float>*>(&factors[j][top]);
        SHEAF_UNROLL(16)
        for (int i = from; i < square; ++i) column[i] -= of_rows.at[i] * value;
      };
      SHEAF_UNROLL(4)
      for (int j = 0; j < top; ++j) subtract(j, solved[j][own], 0);
      SHEAF_UNROLL(16)
      for (int j = 0; j < square; ++j) subtract(top + j, column[j], j + 1);
      SHEAF_UNROLL(16)
      for (int i = 0; i < square; ++i) {
        if (top + square < side) solved[top + i][own] = column[i];
        if (top + i < t.x.rows) t.x(t.row(top + i), c) = column[i];
      }
    }
  }
  lane.barrier();
}

/// Each lane has several loads in flight.
template <class V, class To, class From>
SHEAF_INLINE void copy_values(int lane, const Stored& to, const Stored& from, const std::int32_t* picked) {
  constexpr int batch = 4;
  const int across = to.cols / width_of<V>;
  const int count = to.rows * across;
  SHEAF_UNROLL(1)
  for (int first = lane; first < count; first += batch * team_lanes) {
    V values[batch];
    for (int i = 0; i < batch; ++i) {
      const int at = Kokkos::min(first + i * team_lanes, count - 1);
      const int row = picked ? picked[at / across] : at / across;
      values[i] = load<V>(reinterpret_cast<const From*>(from.at(row, at % across * width_of<V>)));
    }
    for (int i = 0; i < batch; ++i) {
      const int at = first + i * team_lanes;
      if (at < count) store(reinterpret_cast<To*>(to.at(at / across, at % across * width_of<V>)), values[i]);
    }
  }
}

SHEAF_OUT_OF_LINE inline void copy_rows(int lane, Stored to, Stored from, const std::int32_t* picked) {
  const auto copy_as = [&]<class V>(V) SHEAF_INLINE_LAMBDA {
    if (to.is_wide) {
      from.is_wide ? copy_values<V, float, float>(lane, to, from, picked)
                   : copy_values<V, float, Bf16>(lane, to, from, picked);
    } else {
      from.is_wide ? copy_values<V, Bf16, float>(lane, to, from, picked)
                   : copy_values<V, Bf16, Bf16>(lane, to, from, picked);
    }
  };
  const bool in_packets =
      to.is_in_groups(packet_size) && from.is_in_groups(packet_size) && to.cols % packet_size == 0;
  in_packets ? copy_as(Packet{}) : copy_as(float{});
  team_barrier();
}

/// The rest of `TileTeam` on a GPU.
class Arithmetic : public Loops {
 public:
  static constexpr Index block_rows = lines;
  static constexpr Index block_cols = lines;

  SHEAF_INLINE Arithmetic(const Team& member, const TileMath& math) : Loops(member), math_(math) {}

  SHEAF_INLINE void multiply(const Gemm& product, const Tile& factors = {}) const {
    const Product& p = describe(product, factors);
    if (p.method != Method::streamed) {
      multiply_slowly(p);
    } else if (product.transpose_a) {
      multiply_blocks<Method::streamed, false, false>(lane_);
    } else if (product.transpose_b) {
      multiply_blocks<Method::streamed, true, true>(lane_);
    } else {
      multiply_blocks<Method::streamed, true, false>(lane_);
    }
  }

  SHEAF_INLINE void solve(const Operand& lower, const Tile& x) const {
    lane_.build(lane_.scratch().operands,
                [&] { return Triangle{as_tile(lower.matrix), x, lower.transposed}; });
    solve_columns(lane_);
  }

  SHEAF_INLINE void copy(const Matrix& to, const Matrix& from,
                         const View1<const std::int32_t>& picked) const {
    copy_rows(lane_.index(), Stored(to), Stored(from), picked.data());
  }

  /// It lies in registers until it is stored. A product that is not streamed gets there through `spare`.
  /// Its tiles have padding, so it takes them in whole packets.
  class Block : public Sums {
   public:
    SHEAF_INLINE Block(const Arithmetic& team, const Gemm& product, const Tile& spare)
        : Block(team.start_block(product, spare), team.lane_) {}

    using Sums::map;

    template <class Map>
    SHEAF_INLINE void map(const Matrix& other, const Map& of_row) {
      Sums::map<true>(Stored(other), of_row);
    }

    SHEAF_INLINE void store(const Matrix& out) {
      Stored padded(out);
      padded.cols = (padded.cols + packet_size - 1) / packet_size * packet_size;
      padded.is_wide ? store_pairs<true>(padded) : store_packets(padded);
      team_barrier();
    }

   private:
    SHEAF_INLINE Block(const Product& p, const Lane& lane) : Sums(lane, 0, 0, p.out.rows, p.out.cols) {
      if (p.method == Method::streamed) add<Method::streamed>(p.a, true, p.b, true, 0, INT_MAX);
      if (p.method != Method::streamed || p.addend.data) add_addend<true>(*this, p.out);
    }
  };

 private:
  SHEAF_INLINE const Product& describe(const Gemm& product, const Tile& factors) const {
    bool rounds = math_.rounds;
#ifndef SHEAF_HAS_MATRIX_CORES
    rounds = false;
#endif
    return lane_.build(lane_.scratch().operands, [&] { return Product(product, factors, rounds); });
  }

  SHEAF_INLINE void multiply_slowly(const Product& p) const {
    p.method == Method::exact ? multiply_blocks<Method::exact>(lane_)
                              : multiply_blocks<Method::rounded>(lane_);
  }

  SHEAF_INLINE const Product& start_block(Gemm product, const Tile& spare) const {
    product.out = block(as_matrix(spare), 0, product.out.rows, 0, product.out.cols);
    const Product& p = describe(product, {});
    if (p.method != Method::streamed) multiply_slowly(p);
    return p;
  }

  const TileMath& math_;
};

}  // namespace sheaf::team_math
