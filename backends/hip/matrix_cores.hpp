#pragma once

#include "hip/mfma.hpp"

// The matrix cores of MI200 and MI300, for `portable`'s tile product. CMake names this file in
// SHEAF_MATRIX_CORES.

#if defined(__gfx90a__) || defined(__gfx942__)
#define SHEAF_HAS_MATRIX_CORES

namespace sheaf {

struct Wavefront {
  template <class Operand>
  SHEAF_INLINE static void mfma(const Operand& a, const Operand& b, float (&sums)[4]) {
    using Terms = short __attribute__((ext_vector_type(4)));
    using Sums = float __attribute__((ext_vector_type(4)));
    const Sums result = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(
        bits_as<Terms>(a), bits_as<Terms>(b), Sums{sums[0], sums[1], sums[2], sums[3]}, 0, 0, 0);
    for (int i = 0; i < 4; ++i) sums[i] = result[i];
  }
};

using MatrixCores = hip::Mfma<Wavefront>;

}  // namespace sheaf

#endif
