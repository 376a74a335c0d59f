#pragma once

#include "core/arena.hpp"
#include "core/device.hpp"

// MXFP8: e4m3 codes, with a power of two for each 32 of them (Rouhani et al., arXiv:2310.10537). As in Mishra
// et al. (arXiv:2506.08027), gradients are e4m3 too, and a scale is rounded up, so that nothing is clipped.

namespace sheaf::mx {

inline constexpr int block = 32;
/// The scales of a square with this side lie together, in the order in which Blackwell loads them.
inline constexpr int tile = 128;
inline constexpr int tile_blocks = tile * tile / block;

/// A row-major operand, whose blocks lie along its rows. Its memory is whole tiles, padded with zeros.
struct Codes {
  std::uint8_t* data = nullptr;
  std::uint8_t* scales = nullptr;  ///< each stands for 2^(byte − 127), and 255 for NaN
  Index rows = 0;
  Index cols = 0;  ///< with the padding

  Codes() = default;
  constexpr Codes(Index row_count, Index col_count)
      : rows(row_count), cols(round_up(std::max<Index>(col_count, 1), tile)) {}
  Codes(Arena& arena, Index row_count, Index col_count) : Codes(row_count, col_count) {
    data = arena.take<std::uint8_t>(size());
    scales = arena.take<std::uint8_t>(size() / block);
  }

  SHEAF_INLINE explicit operator bool() const { return data != nullptr; }
  SHEAF_INLINE Index size() const { return round_up(rows, tile) * cols; }

  /// Where in `scales` a code's scale is. cuBLASLt and CUTLASS both fix this layout.
  SHEAF_INLINE constexpr Index scale_index(Index row, Index col) const {
    return (row / tile * (cols / tile) + col / tile) * tile_blocks + row % 32 * 16 + row % tile / 32 * 4 +
           col % tile / block;
  }
};

/// A matrix, its transpose or both. Each is rounded from the original, since their blocks differ.
struct Copies {
  Codes plain;
  Codes transposed;
};

/// Rows of a bf16 matrix. The pointers are optional, and to device memory.
struct Source {
  ConstMatrix values;
  const std::int32_t* map = nullptr;  ///< row r is row `map[r]` of the values, or zeros for -1
  const std::int32_t* end = nullptr;  ///< at a tile's edge; later rows are neither read nor written
};

/// A block's scale is the least power of two that brings it within e4m3's range, or NaN if one of its values
/// is not finite.
void cast(const Device& device, const Source& from, const Copies& to);

/// The codes times their scales, which bf16 holds exactly. `to` has the codes' rows and padded columns.
void widen(const Device& device, const Codes& from, const Matrix& to);

/// out = a · bᵀ + addend, with sums in fp32. With experts it is one product for each, over that one's slots.
struct Gemm {
  /// How the experts' slots and weights lie. Both start at the edges of tiles.
  enum class Kind : std::uint8_t {
    dense,
    forward,      ///< slots are rows of `a` and `out`; the weights lie one below the other in `b`
    input_grad,   ///< likewise, but they lie side by side
    weight_grad,  ///< slots are columns of `a` and `b`; the results lie one below the other
  };

  /// One expert's product: its sizes, and where its parts of the matrices start.
  struct Group {
    Index rows, cols, inner;
    Index a_row, a_col, b_row, b_col, out_row;
  };

  Codes a;
  Codes b;
  Matrix out;     ///< bf16; fp32 for a weight's gradient
  Matrix addend;  ///< optional; of the type of `out`. With experts only for a weight's gradient, and `out`
                  ///< itself
  Kind kind = Kind::dense;
  Index experts = 0;
  const std::int32_t* first_slot = nullptr;  ///< [experts + 1], on the device

  SHEAF_INLINE Group group(Index expert) const {
    const Index first = first_slot[expert];
    const Index slots = first_slot[expert + 1] - first;
    if (kind == Kind::weight_grad) return {a.rows, out.cols, slots, 0, first, 0, first, expert * a.rows};
    if (kind == Kind::forward) return {slots, out.cols, a.cols, first, 0, expert * out.cols, 0, first};
    return {slots, out.cols, a.cols, first, 0, 0, expert * a.cols, first};
  }
};

}  // namespace sheaf::mx
