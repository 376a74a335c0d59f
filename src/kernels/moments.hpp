#pragma once

#include <cstdint>

#include "core/index_range.hpp"
#include "core/matrix.hpp"
#include "core/random.hpp"

namespace sheaf {

/// The part of a shard that one launch updates. With moments in bf16 it lies in one tensor, and its value `i`
/// is element `first + i / pitch × stride + i % pitch`. Rounding depends on that, so no layout changes it.
struct ShardStretch {
  IndexRange range;
  Random tensor{0};
  Index first = 0;
  Index pitch = 0;
  Index stride = 0;

  SHEAF_INLINE Index element(Index in_shard) const {
    // Rows start on multiples of 8. Counted from one, the values of a thread's batch share their row.
    const Index lead = range.first % 8;
    const Index i = in_shard - range.first + lead;
    return first - lead + (pitch == stride ? i : i / pitch * stride + i % pitch);
  }
};

/// Stochastic rounding (Gupta et al., arXiv:1502.02551), by the low 16 bits of `noise`. Rounded to the
/// nearest, a moment would stop at any change below 2⁻⁹ of it, as with a beta of 0.999.
SHEAF_INLINE void store_moment(Bf16& to, float value, std::uint64_t noise) {
  to.bits = static_cast<std::uint16_t>((bits_as<std::uint32_t>(value) + (noise & 0xffffU)) >> 16);
}

SHEAF_INLINE void store_moment(float& to, float value, std::uint64_t /*noise*/) { to = value; }

}  // namespace sheaf
