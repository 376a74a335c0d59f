#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "core/scalar.hpp"

#ifdef __AVX512BW__
#include <immintrin.h>
#endif

// The widest vectors that the build's target has.

namespace sheaf::cpu {

#if defined(__AVX512F__)
inline constexpr int lanes = 16;
#elif defined(__AVX__)
inline constexpr int lanes = 8;
#else
inline constexpr int lanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * lanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * lanes)));
using Halves = std::uint16_t __attribute__((vector_size(2 * lanes)));

template <class Vector>
struct __attribute__((packed, may_alias)) Unaligned {
  Vector value;
};

template <class Vector>
__attribute__((noinline)) Vector load_bytes(const void* from, std::size_t bytes) {
  Vector part{};
  std::memcpy(&part, from, bytes);
  return part;
}

template <class Vector>
__attribute__((noinline)) void store_bytes(void* to, Vector part, std::size_t bytes) {
  std::memcpy(to, &part, bytes);
}

/// The first `count` elements, and zeros after them. `count` may be out of range at either end.
template <class Vector, class T>
SHEAF_INLINE Vector load_first(const T* from, Index count) {
  if (count >= static_cast<Index>(sizeof(Vector) / sizeof(T))) [[likely]] {
    return reinterpret_cast<const Unaligned<Vector>*>(from)->value;
  }
  return count > 0 ? load_bytes<Vector>(from, count * sizeof(T)) : Vector{};
}

template <class Vector, class T>
SHEAF_INLINE void store_first(T* to, Vector values, Index count) {
  if (count >= static_cast<Index>(sizeof(Vector) / sizeof(T))) [[likely]] {
    reinterpret_cast<Unaligned<Vector>*>(to)->value = values;
  } else if (count > 0) {
    store_bytes(to, values, count * sizeof(T));
  }
}

SHEAF_INLINE Words widen(Halves halves) {
#ifdef __AVX512BW__
  return bits_as<Words>(_mm512_maskz_cvtepu16_epi32(0xffff, bits_as<__m256i>(halves)));
#else
  return __builtin_convertvector(halves, Words);
#endif
}

/// Rounds to bf16.
SHEAF_INLINE Halves narrow(Floats values) {
#ifdef __AVX512BF16__
  return bits_as<Halves>(_mm512_cvtneps_pbh(values));
#else
  return __builtin_convertvector(round_to_bf16(bits_as<Words>(values)), Halves);
#endif
}

SHEAF_INLINE Floats load_floats(const float* from, Index count) { return load_first<Floats>(from, count); }

SHEAF_INLINE Floats load_floats(const Bf16* from, Index count) {
  return bits_as<Floats>(widen(load_first<Halves>(from, count)) << 16);
}

SHEAF_INLINE void store_floats(float* to, Floats values, Index count) { store_first(to, values, count); }
SHEAF_INLINE void store_floats(Bf16* to, Floats values, Index count) {
  store_first(to, narrow(values), count);
}

/// Alternates the lanes of `a` and `b`, from lane `first` on.
template <int first, int... lane>
SHEAF_INLINE Words zip(Words a, Words b, std::integer_sequence<int, lane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (first + lane / 2 + lane % 2 * lanes)...);
}

SHEAF_INLINE void transpose(Words (&square)[lanes]) {
  constexpr auto all = std::make_integer_sequence<int, lanes>();
#pragma GCC unroll 4
  for (int round = 1; round < lanes; round *= 2) {
    Words zipped[lanes];
#pragma GCC unroll 8
    for (int i = 0; i < lanes / 2; ++i) {
      zipped[2 * i] = zip<0>(square[i], square[i + lanes / 2], all);
      zipped[2 * i + 1] = zip<lanes / 2>(square[i], square[i + lanes / 2], all);
    }
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i) square[i] = zipped[i];
  }
}

}  // namespace sheaf::cpu
