#pragma once

#include <cstdint>

#include "core/device.hpp"
#include "core/matrix.hpp"
#include "core/random.hpp"

namespace sheaf {

/// fp32 master weights without a second copy. In bf16 the weight that the layers read is the master's
/// upper half, rounded, and `remainder` holds the 16 bits that restore the master exactly.
struct MasterWeights {
  Matrix value;
  std::int16_t* remainder = nullptr;  ///< laid out as `value`; null in fp32, or if nothing is trained

  MasterWeights row_range(Index first, Index count) const {
    return {value.row_range(first, count), remainder != nullptr ? remainder + first * value.stride : nullptr};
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

/// How fresh weights are drawn: first + second × (0, a normal value, a uniform value), or its logarithm.
struct Init {
  enum class Kind : std::uint8_t { constant, normal, uniform, log_of_uniform };
  Kind kind = Kind::constant;
  float first = 0;
  float second = 0;
};

void initialize_weights(const Device& device, const MasterWeights& weights, const Init& init, Random random);

// `dense` is [rows, cols] without padding, in staging or device memory.
void set_weights(const Device& device, const MasterWeights& weights, const float* dense);
void get_weights(const Device& device, const MasterWeights& weights, float* dense);

}  // namespace sheaf
