#pragma once

#include <cstddef>
#include <cstdint>

// Marks code that both the host and the device run, without needing a Kokkos header.
#if defined(__CUDACC__) || defined(__HIPCC__)
#define SHEAF_INLINE __host__ __device__ inline __attribute__((always_inline))
#else
#define SHEAF_INLINE inline __attribute__((always_inline))
#endif

namespace sheaf {

/// Extents and offsets. Rows times width passes 2^31 in ordinary runs.
using Index = std::int64_t;

template <class To, class From>
SHEAF_INLINE To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

/// The upper half of a float's bits, or of a vector of them, rounded to the nearest, ties to even.
template <class Bits>
SHEAF_INLINE Bits round_to_bf16(Bits word) {
  const Bits rounded = word + 0x7fffU + ((word >> 16) & 1U);
  return ((word & 0x7fffffffU) > 0x7f800000U ? word | 0x400000U : rounded) >> 16;  // a NaN stays one
}

/// Two bytes on every platform; Kokkos's `bhalf_t` is a float in host builds.
struct Bf16 {
  std::uint16_t bits;

  Bf16() = default;

  SHEAF_INLINE explicit Bf16(float value) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    bits = static_cast<std::uint16_t>(round_to_bf16(bits_as<std::uint32_t>(value)));
#endif
  }

  SHEAF_INLINE explicit operator float() const { return bits_as<float>(std::uint32_t{bits} << 16); }
};

enum class DType : std::uint8_t { f32, bf16 };

SHEAF_INLINE constexpr Index size_of(DType type) { return type == DType::f32 ? 4 : 2; }

constexpr const char* name_of(DType type) { return type == DType::f32 ? "fp32" : "bf16"; }

/// Calls `function` with a value of the C++ type that `type` names.
template <class Function>
decltype(auto) with_scalar(DType type, Function&& function) {
  return type == DType::f32 ? function(float{}) : function(Bf16{});
}

SHEAF_INLINE constexpr Index ceil_div(Index value, Index divisor) { return (value + divisor - 1) / divisor; }

SHEAF_INLINE constexpr Index round_up(Index value, Index multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace sheaf
