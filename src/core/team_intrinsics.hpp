#pragma once

#include "core/intrinsics.hpp"
#include "core/kokkos.hpp"  // which declares HIP's functions

// What a GPU's team needs of vendors' compilers, beyond "core/intrinsics.hpp".

#define SHEAF_INLINE_LAMBDA __attribute__((always_inline))

namespace sheaf {

/// Kokkos's needs the team's handle, and tests the block's shape each time.
SHEAF_INLINE void team_barrier() {
#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
  __syncthreads();
#endif
}

// These tell the compiler where a pointer that came from memory leads.

SHEAF_INLINE void* in_team_scratch(void* pointer) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isShared(pointer));
#elif defined(__HIP_DEVICE_COMPILE__)
  __builtin_assume(__builtin_amdgcn_is_shared(pointer));
#endif
  return pointer;
}

template <class T>
SHEAF_INLINE T* in_device_memory(T* pointer) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(pointer));
#endif
  return pointer;
}

}  // namespace sheaf
