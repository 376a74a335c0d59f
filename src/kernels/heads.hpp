#pragma once

#include "core/device.hpp"
#include "core/matrix.hpp"

// Work on a part of each head, for attention whose heads are put together from several projections.

namespace sheaf {

/// Head `h` has the `width` columns of `matrix` from `h × pitch` on. With a pitch of 0 all heads share them.
struct HeadColumns {
  Matrix matrix;
  Index heads = 0;
  Index pitch = 0;
  Index width = 0;

  HeadColumns part(Index first, Index count) const {
    return {matrix.col_range(first, matrix.cols - first), heads, pitch, count};
  }
};

/// Copies as many columns as both have, and zeroes the rest of `to`. Shared columns get the sum of the heads.
void copy_heads(const Device& device, const HeadColumns& from, const HeadColumns& to);

/// RoPE in place on all of `x`'s columns. If `interleaved`, a pair is two neighbours. `inverse` is its
/// backward pass.
void rotate_columns(const Device& device, const HeadColumns& x, const ConstMatrix& angles, bool interleaved,
                    bool inverse);

}  // namespace sheaf
