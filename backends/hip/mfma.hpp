#pragma once

#include <cstdint>

#include "core/scalar.hpp"

namespace sheaf::hip {

/// What "kernels/team_product.hpp" asks for, through CDNA's 16 x 16 x 16 MFMA in bf16. `Wave` has `lane()`
/// and the instruction, so that a test can emulate them.
///
/// A lane gives the instruction four terms of line `lane % 16`, and gets four rows of column `lane % 16`.
/// With the operands swapped, those are four neighbours in a row.
template <class Wave>
struct Mfma {
  static constexpr int lanes = 64;

  struct alignas(8) Operand {
    std::uint16_t term[4];
  };

  SHEAF_INLINE static int lane() { return Wave::lane(); }
  SHEAF_INLINE static int row(int /*i*/) { return lane() % 16; }
  SHEAF_INLINE static int col(int i) { return lane() / 16 * 4 + i; }

  SHEAF_INLINE static Operand load(const Bf16* corner, int stride, bool terms_along_rows) {
    const int line = lane() % 16;
    Operand operand;
    for (int i = 0; i < 4; ++i) {
      const int term = lane() / 16 * 4 + i;
      operand.term[i] = corner[terms_along_rows ? line * stride + term : term * stride + line].bits;
    }
    return operand;
  }

  SHEAF_INLINE static void multiply_add(float (&sums)[4], const Operand& a, const Operand& b) {
    Wave::mfma(b, a, sums);
  }
};

}  // namespace sheaf::hip
