#pragma once

#include "core/intrinsics.hpp"

// The 8-bit float with 4 bits of exponent and 3 of fraction (Micikevicius et al., arXiv:2209.05433). It has
// no infinity, and its largest value is 448.

namespace sheaf {

/// The nearest code, ties to even. Values beyond the largest get that one.
SHEAF_INLINE std::uint32_t e4m3_bits(float value) {
  const std::uint32_t sign = bits_as<std::uint32_t>(value) >> 24 & 0x80U;
  const std::uint32_t size = bits_as<std::uint32_t>(value) & 0x7fffffffU;
  if (size > 0x7f800000U) return 0x7fU;
  // Subnormal codes count steps of 2^-9, which is the last bit of a float near 2^14.
  if (size < 0x3c800000U) return sign | (bits_as<std::uint32_t>(bits_as<float>(size) + 0x1p14F) & 0xfU);
  const std::uint32_t code = ((size + 0x7ffffU + (size >> 20 & 1U)) >> 20) - (120U << 3);
  return sign | (code < 0x7eU ? code : 0x7eU);
}

SHEAF_INLINE std::uint32_t e4m3_pair_bits(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  std::uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return e4m3_bits(low) | e4m3_bits(high) << 8;
#endif
}

SHEAF_INLINE float e4m3_value(std::uint8_t code) {
  const std::uint32_t size = code & 0x7fU;
  if (size == 0x7fU) return NAN;
  const float value =
      size < 8 ? static_cast<float>(size) * 0x1p-9F : bits_as<float>((size + (120U << 3)) << 20);
  return code < 0x80U ? value : -value;
}

}  // namespace sheaf
