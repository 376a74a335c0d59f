#pragma once

#include "cuda/delta/elementwise.cuh"

namespace sheaf::cuda::delta {

/// A thread's place in consecutive rows of a matrix, of which those from `count` on are not its to touch.
///
/// The instructions are spelled out: the compiler would spend several on each address, and a branch on each
/// test.
struct Lines {
  Bf16* first;
  int stride_bytes;
  int count;

  __device__ __forceinline__ static Lines of(const MatrixOf<Bf16>& matrix, int row, int col, int count) {
    const int stride_bytes = static_cast<int>(matrix.stride) * 2;
    return {Lines{matrix.data + col, stride_bytes, 0}.row(row), stride_bytes, count};
  }

  __device__ __forceinline__ Bf16* row(int r) const {
    Bf16* address;
    asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(address) : "r"(stride_bytes), "r"(r), "l"(first));
    return address;
  }

  __device__ __forceinline__ Lines from(int r) const { return {row(r), stride_bytes, count - r}; }

  /// Zeros for a row that is not there.
  __device__ __forceinline__ Packed<2> load_pair(int r) const {
    Packed<2> pair{};
    asm volatile("{ .reg .pred there; setp.gt.s32 there, %2, %3; @there ld.global.cs.b32 %0, [%1]; }"
                 : "+r"(pair.word[0])
                 : "l"(row(r)), "r"(count), "r"(r));
    return pair;
  }

  __device__ __forceinline__ void store(int r, Packed<2> pair) const {
    asm volatile(
        "{ .reg .pred there; setp.gt.s32 there, %1, %2; @there st.global.cs.b32 [%0], %3; }" ::"l"(row(r)),
        "r"(count), "r"(r), "r"(pair.word[0]));
  }

  __device__ __forceinline__ void store(int r, const Packed<8>& values) const {
    asm volatile(
        "{ .reg .pred there; setp.gt.s32 there, %1, %2; @there st.global.v4.b32 [%0], {%3,%4,%5,%6}; }" ::"l"(
            row(r)),
        "r"(count), "r"(r), "r"(values.word[0]), "r"(values.word[1]), "r"(values.word[2]),
        "r"(values.word[3]));
  }
};

}  // namespace sheaf::cuda::delta
