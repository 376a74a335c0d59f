#pragma once

#include <cstdint>

#include "core/scalar.hpp"

// NVIDIA's matrix cores from compute capability 8.0 on, for `portable`'s tile product. CMake names this file
// in SHEAF_MATRIX_CORES; "kernels/team_product.hpp" says what it must offer.

#if __CUDA_ARCH__ >= 800
#define SHEAF_HAS_MATRIX_CORES

namespace sheaf {

struct MatrixCores {
  static constexpr int lanes = 32;

  struct Operand {
    std::uint32_t word[4];
  };

  SHEAF_INLINE static int lane() { return static_cast<int>(threadIdx.x); }
  SHEAF_INLINE static int row(int i) { return lane() / 4 + (i & 2) * 4; }
  SHEAF_INLINE static int col(int i) { return i / 4 * 8 + lane() % 4 * 2 + (i & 1); }

  SHEAF_INLINE static Operand load(const Bf16* corner, int stride, bool terms_along_rows) {
    const auto at = [&](int row, int col) {
      return static_cast<std::uint32_t>(__cvta_generic_to_shared(corner + row * stride + col));
    };
    Operand f;
    if (terms_along_rows) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(f.word[0]), "=r"(f.word[1]), "=r"(f.word[2]), "=r"(f.word[3])
                   : "r"(at(lane() % 16, lane() / 16 * 8))
                   : "memory");
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(f.word[0]), "=r"(f.word[1]), "=r"(f.word[2]), "=r"(f.word[3])
                   : "r"(at(lane() % 8 + lane() / 16 * 8, lane() & 8))
                   : "memory");
    }
    return f;
  }

  SHEAF_INLINE static void multiply_add(float (&sums)[8], const Operand& a, const Operand& b) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* const sum = sums + 4 * half;
      asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
          "{%0,%1,%2,%3};"
          : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
          : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b.word[half]),
            "r"(b.word[half + 2]));
    }
  }
};

}  // namespace sheaf

#endif
