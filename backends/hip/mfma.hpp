#pragma once

#include <cstdint>

#include "core/scalar.hpp"

namespace sheaf::hip {

/// What "kernels/team/gpu_product.hpp" asks for, through CDNA's 16 x 16 x 16 MFMA in bf16. `Wave` has the
/// instruction, so that a test can emulate it.
///
/// A lane gives the instruction four terms of line `lane % 16`, and gets four rows of column `lane % 16`.
/// With the operands swapped, those are four neighbours in a row.
template <class Wave>
struct Mfma {
  static constexpr int lanes = 64;
  static constexpr int rows_each = 1;

  struct alignas(8) Operand {
    std::uint16_t term[4];
  };

  struct alignas(16) Packet {
    std::uint16_t term[8];
  };

  /// It waits in registers.
  struct Copy {
    Packet packet;
    Bf16* to;
  };

  SHEAF_INLINE static int row(int lane, int /*r*/) { return lane % 16; }
  SHEAF_INLINE static int col(int lane, int c) { return sharer(lane) * 4 + c; }
  SHEAF_INLINE static int sharer(int lane) { return lane / 16; }

  SHEAF_INLINE static Copy start_copy(Bf16* to, const void* from, bool exists) {
    return {exists ? *static_cast<const Packet*>(from) : Packet{}, to};
  }

  SHEAF_INLINE static void finish_copies(const Copy (&copies)[4]) {
    for (const Copy& copy : copies) *reinterpret_cast<Packet*>(copy.to) = copy.packet;
  }

  SHEAF_INLINE static Operand load(int lane, const Bf16* corner, int stride, bool along_rows,
                                   bool /*is_right*/) {
    const int line = lane % 16;
    Operand operand;
    for (int i = 0; i < 4; ++i) {
      const int term = lane / 16 * 4 + i;
      operand.term[i] = corner[along_rows ? line * stride + term : term * stride + line].bits;
    }
    return operand;
  }

  SHEAF_INLINE static void multiply_add(float (&sums)[1][4], const Operand& a, const Operand& b) {
    Wave::mfma(b, a, sums[0]);
  }
};

}  // namespace sheaf::hip
