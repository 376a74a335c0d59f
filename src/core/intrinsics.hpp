#pragma once

#include <cmath>
#include <cstdint>

// All that src/ knows of vendors' compilers and instructions, each beside its portable form.
// scripts/check_includes.py keeps them out of every other file.

#if defined(__CUDACC__) || defined(__HIPCC__)
#define SHEAF_GPU_COMPILER
/// KOKKOS_FORCEINLINE_FUNCTION, for code that files without Kokkos share.
#define SHEAF_INLINE __host__ __device__ inline __attribute__((always_inline))
#else
#define SHEAF_INLINE inline __attribute__((always_inline))
#endif

#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define SHEAF_PRAGMA(text) _Pragma(#text)
/// Keeps several loads in flight on a GPU. A host compiler decides for itself.
#define SHEAF_UNROLL(count) SHEAF_PRAGMA(unroll count)
#else
#define SHEAF_UNROLL(count)
#endif

namespace sheaf {

/// Whether the host's vector registers hold 16 floats.
inline constexpr bool has_wide_vectors = __BIGGEST_ALIGNMENT__ >= 64;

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

#ifdef __CUDA_ARCH__

SHEAF_INLINE std::uint16_t bf16_bits(float value) {
  std::uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

SHEAF_INLINE std::uint32_t bf16_pair_bits(float low, float high) {
  std::uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

SHEAF_INLINE float approximate_exp(float x) { return __expf(x); }
SHEAF_INLINE float approximate_inverse(float x) { return __fdividef(1.0F, x); }

#else

SHEAF_INLINE std::uint16_t bf16_bits(float value) {
  return static_cast<std::uint16_t>(round_to_bf16(bits_as<std::uint32_t>(value)));
}

SHEAF_INLINE std::uint32_t bf16_pair_bits(float low, float high) {
  return bf16_bits(low) | std::uint32_t{bf16_bits(high)} << 16;
}

SHEAF_INLINE float approximate_exp(float x) { return expf(x); }
SHEAF_INLINE float approximate_inverse(float x) { return 1.0F / x; }

#endif

#ifndef SHEAF_GPU_COMPILER

/// For the compiler's vectors of eight 16-bit words, 32-bit words and floats.
template <class Halves, class Bits, class Floats>
SHEAF_INLINE Halves bf16_vector_bits(Floats values) {
#if defined(__AVX512BF16__) && defined(__AVX512VL__) && __has_builtin(__builtin_ia32_cvtneps2bf16_v8sf)
  return bits_as<Halves>(__builtin_ia32_cvtneps2bf16_v8sf(values));  // subnormals become zero
#else
  return __builtin_convertvector(round_to_bf16(bits_as<Bits>(values)), Halves);
#endif
}

#endif

}  // namespace sheaf
