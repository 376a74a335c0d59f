#pragma once

#include <numbers>

// Exponentials in one special-function instruction. Subnormal results become zero.

namespace sheaf::cuda {

inline constexpr float log2_e = std::numbers::log2e_v<float>;

__device__ __forceinline__ float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

__device__ __forceinline__ float fast_exp(float x) { return fast_exp2(x * log2_e); }

}  // namespace sheaf::cuda
