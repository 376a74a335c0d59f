#pragma once

#include <cmath>
#include <cstdint>

#include "core/scalar.hpp"

namespace sheaf {

/// Number `i` of SplitMix64 from `state`: Steele, Lea and Flood, "Fast splittable pseudorandom number
/// generators" (2014).
SHEAF_INLINE std::uint64_t split_mix(std::uint64_t state, std::uint64_t i) {
  std::uint64_t z = state + i * 0x9e3779b97f4a7c15ULL;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ULL;
  z = (z ^ (z >> 27)) * 0x94d049bb133111ebULL;
  return z ^ (z >> 31);
}

/// Counter-based random numbers: value `i` of a stream depends on the key and on `i` alone, so any
/// thread or rank can draw any part, and nothing needs saving to resume. Kokkos's generators have a state for
/// each thread.
class Random {
 public:
  SHEAF_INLINE explicit Random(std::uint64_t seed) : key_(split_mix(seed, 0)) {}

  /// An independent stream.
  SHEAF_INLINE Random fork(std::uint64_t stream) const {
    return Random(bits(stream) ^ 0x5851f42d4c957f2dULL);
  }

  SHEAF_INLINE std::uint64_t bits(std::uint64_t i) const { return split_mix(key_, i); }

  /// In (0, 1).
  SHEAF_INLINE float uniform(std::uint64_t i) const { return unit(bits(i)); }

  /// By the Box-Muller transform.
  SHEAF_INLINE float normal(std::uint64_t i) const {
    const std::uint64_t word = bits(i);
    return sqrtf(-2.0F * logf(unit(word))) * cosf(6.2831853F * unit(word << 32));
  }

 private:
  SHEAF_INLINE static float unit(std::uint64_t word) {
    return (static_cast<float>(word >> 41) + 0.5F) * 0x1p-23F;
  }

  std::uint64_t key_;
};

}  // namespace sheaf
