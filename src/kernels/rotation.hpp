#pragma once

#include <cmath>

#include "kernels/packet.hpp"

namespace sheaf {

/// A row of `angles` has its cosines, and then its sines.
SHEAF_INLINE void store_angle(const MatrixOf<float>& angles, Index row, Index pair, float angle) {
  angles(row, pair) = cosf(angle);
  angles(row, angles.cols / 2 + pair) = sinf(angle);
}

/// One row's RoPE, applied while a head is read. Channel `j` pairs with `j + pairs`.
struct Rotation {
  const float* angles = nullptr;
  int pairs = 0;
  float direction = 1;  ///< -1 turns back

  /// The turned value at `col`, given `read(col)` for the head's own values.
  template <class V, class Read>
  SHEAF_INLINE V apply(int col, Read read) const {
    return apply<V>(col, read(col), read);
  }

  /// The same, if `read(col)` is at hand.
  template <class V, class Read>
  SHEAF_INLINE V apply(int col, const V& own, Read read) const {
    if (col >= 2 * pairs) return own;
    const bool first = col < pairs;
    const int pair = first ? col : col - pairs;
    const V partner = read(first ? col + pairs : pair);
    return own * load<V>(angles + pair) +
           partner * load<V>(angles + pairs + pair) * (first ? -direction : direction);
  }
};

/// Whether a packet never straddles two heads or the two halves of the pairs.
inline bool rotates_packets(Index head_size, const Matrix& angles) {
  return head_size % packet_size == 0 && angles.cols % (Index{2} * packet_size) == 0;
}

}  // namespace sheaf
