#pragma once

#include <cstdint>

#include "core/device.hpp"
#include "core/index_range.hpp"
#include "core/matrix.hpp"
#include "core/random.hpp"

namespace sheaf {

/// Parameters and shards are padded to a multiple of this, so that elementwise kernels need no remainder
/// loop.
inline constexpr Index shard_granule = 128;

/// fp32 master weights (Micikevicius et al., arXiv:1710.03740) without a second copy. In bf16 the weight
/// that the layers read is the master's upper half, rounded, and `remainder` holds the 16 bits that restore
/// the master exactly.
struct MasterWeights {
  Matrix value;
  /// For the elements in `own`; null in fp32, or if nothing is trained.
  std::int16_t* remainder = nullptr;
  /// What this rank updates, in elements from `value.data`. It may reach past either end.
  IndexRange own{0, INT64_MAX};
  /// If `value` is a buffer that layers take turns in: the values of the elements in `own`.
  void* kept = nullptr;

  MasterWeights block(IndexRange rows, IndexRange cols) const {
    return {value.row_range(rows.first, rows.count).col_range(cols.first, cols.count),
            remainder,
            {own.first - rows.first * value.stride - cols.first, own.count},
            kept};
  }

  /// Where an element in `own` has its value from step to step.
  void* home_of(Index element) const {
    const Index bytes = size_of(value.type);
    return kept != nullptr ? static_cast<std::byte*>(kept) + (element - own.first) * bytes
                           : static_cast<std::byte*>(value.data) + element * bytes;
  }
};

SHEAF_INLINE float join_master(Bf16 value, std::int16_t remainder) {
  return bits_as<float>((std::uint32_t{value.bits} << 16) + static_cast<std::uint32_t>(remainder));
}

SHEAF_INLINE void split_master(float master, Bf16& value, std::int16_t& remainder) {
  // Rounding would carry a GPU's NaN, which is all ones, out of the exponent and make it a zero.
  const auto bits = master == master ? bits_as<std::uint32_t>(master) : 0x7fc00000U;
  value.bits = static_cast<std::uint16_t>((bits + 0x8000U) >> 16);
  remainder = static_cast<std::int16_t>(bits);
}

// An fp32 weight is its own master.
SHEAF_INLINE float join_master(float value, std::int16_t /*remainder*/) { return value; }
SHEAF_INLINE void split_master(float master, float& value, std::int16_t& /*remainder*/) { value = master; }

/// How fresh weights are drawn: first + second × (0, a normal value, a uniform value), or its logarithm.
struct Init {
  enum class Kind : std::uint8_t { constant, normal, uniform, log_of_uniform };
  Kind kind = Kind::constant;
  float first = 0;
  float second = 0;
};

/// An element's value depends on its place in the whole tensor alone, which for `(row, col)` is
/// `first + row × stride + col`.
void initialize_weights(const Device& device, const MasterWeights& weights, const Init& init, Random random,
                        Index first, Index stride);

// `values` has rows `stride` apart, in staging or device memory.
void set_weights(const Device& device, const MasterWeights& weights, const float* values, Index stride);
/// Writes only what this rank owns.
void get_weights(const Device& device, const MasterWeights& weights, float* values, Index stride);

}  // namespace sheaf
