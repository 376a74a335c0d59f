#pragma once

#include <chrono>

#include "core/scalar.hpp"

// Kokkos has no clock for kernels, so this header too knows a vendor's instruction.

namespace sheaf {

#ifdef __HIPCC__
inline constexpr bool has_device_clock = false;
#else
inline constexpr bool has_device_clock = true;
#endif

/// From an arbitrary start. Unlike a count of cycles, it does not follow a GPU's clock rate.
SHEAF_INLINE Index nanoseconds_now() {
#if defined(__CUDA_ARCH__)
  Index time = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
#elif defined(__HIP_DEVICE_COMPILE__)
  return 0;
#else
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
#endif
}

}  // namespace sheaf
