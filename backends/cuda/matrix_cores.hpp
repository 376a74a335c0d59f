#pragma once

#include <cstdint>

#include "core/scalar.hpp"

// NVIDIA's matrix cores from compute capability 8.0 on, for `portable`'s tile product. CMake names this file
// in SHEAF_MATRIX_CORES; "kernels/team/gpu_product.hpp" says what it must offer.

#if __CUDA_ARCH__ >= 800
#define SHEAF_HAS_MATRIX_CORES

namespace sheaf {

struct MatrixCores {
  static constexpr int lanes = 32;
  static constexpr int rows_each = 2;

  struct Operand {
    std::uint32_t word[4];
  };
  struct Copy {};

  SHEAF_INLINE static int row(int lane, int r) { return lane / 4 + 8 * r; }
  SHEAF_INLINE static int col(int lane, int c) { return c / 2 * 8 + sharer(lane) * 2 + c % 2; }
  SHEAF_INLINE static int sharer(int lane) { return lane % 4; }

  SHEAF_INLINE static Copy start_copy(Bf16* to, const void* from, bool exists) {
    asm volatile(
        "{.reg .pred absent; setp.eq.u32 absent, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, "
        "absent;}" ::"r"(shared(to)),
        "l"(from), "r"(static_cast<std::uint32_t>(exists))
        : "memory");
    return {};
  }

  SHEAF_INLINE static void finish_copies(const Copy (& /*copies*/)[4]) {
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  SHEAF_INLINE static Operand load(int lane, const Bf16* corner, int stride, bool along_rows, bool is_right) {
    // Each eight lanes name the rows of one quarter. The two operands take the quarters in other orders.
    const int down = lane / (along_rows == is_right ? 16 : 8) % 2;
    const int across = lane / (along_rows == is_right ? 8 : 16) % 2;
    const std::uint32_t row = shared(corner + (8 * down + lane % 8) * stride + 8 * across);
    Operand f;
    if (along_rows) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(f.word[0]), "=r"(f.word[1]), "=r"(f.word[2]), "=r"(f.word[3])
                   : "r"(row)
                   : "memory");
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(f.word[0]), "=r"(f.word[1]), "=r"(f.word[2]), "=r"(f.word[3])
                   : "r"(row)
                   : "memory");
    }
    return f;
  }

  SHEAF_INLINE static void multiply_add(float (&sums)[2][4], const Operand& a, const Operand& b) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
          "{%0,%1,%2,%3};"
          : "+f"(sums[0][2 * half]), "+f"(sums[0][2 * half + 1]), "+f"(sums[1][2 * half]),
            "+f"(sums[1][2 * half + 1])
          : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b.word[2 * half]),
            "r"(b.word[2 * half + 1]));
    }
  }

 private:
  SHEAF_INLINE static std::uint32_t shared(const Bf16* pointer) {
    return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
  }
};

}  // namespace sheaf

#endif
