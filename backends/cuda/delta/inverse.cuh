#pragma once

#include "cuda/delta/elementwise.cuh"

// Inverts I + A, where A is the strictly lower part of β K Kᵀ, by block substitution on tensor cores.
//
// A series in powers of A would overflow when the keys are alike. Substitution only ever forms blocks of the
// inverse, whose entries lie within ±1 as those of A do. That allows fp16, with three more bits than bf16.

namespace sheaf::cuda::delta {

using Block = Accumulator<16>;
inline constexpr int blocks_per_chunk = chunk_size / 16;

/// A warp's 16 rows of a lower triangle, from the diagonal block leftwards.
using BlockRow = Block[blocks_per_chunk];

__device__ __forceinline__ Fragment to_half(const Block& block) {
  Fragment f;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;"
        : "=r"(f.word[j])
        : "f"(block.value[2 * j + 1]), "f"(block.value[2 * j]));
  }
  return f;
}

__device__ __forceinline__ Fragment transposed(const Fragment& f) {
  Fragment result;
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                 : "=r"(result.word[j % 2 * 2 + j / 2])
                 : "r"(f.word[j]));
  }
  return result;
}

/// sum += a bᵀ, for fp16 operands.
__device__ __forceinline__ void mma_half(Block& sum, const Fragment& a, const Fragment& b) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float* to = sum.value + 4 * half;
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
        "{%0,%1,%2,%3};"
        : "+f"(to[0]), "+f"(to[1]), "+f"(to[2]), "+f"(to[3])
        : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b.word[half]),
          "r"(b.word[half + 2]));
  }
}

/// Doubles the size of the inverted diagonal blocks with T ← T - T A T, where A has only the entries that
/// join two neighbouring blocks. `gram` is symmetric, so it gives Aᵀ too.
__device__ __forceinline__ Block invert_diagonal(const Block& gram, const float* beta) {
  Block inverse;
  Block upper;  // -Aᵀ
#pragma unroll
  for (int i = 0; i < Block::size; ++i) {
    const int row = Block::row(i);
    const int col = Block::col(i);
    upper.value[i] = col > row ? -beta[col] * gram.value[i] : 0.0F;
    const bool in_pair = row == col + 1 && row % 2 == 1;
    inverse.value[i] = in_pair ? -beta[row] * gram.value[i] : static_cast<float>(row == col);
  }
#pragma unroll
  for (unsigned size = 2; size < 16; size *= 2) {
    Block joining;
#pragma unroll
    for (int i = 0; i < Block::size; ++i) {
      joining.value[i] =
          static_cast<unsigned>(Block::row(i) ^ Block::col(i)) / size == 1 ? upper.value[i] : 0.0F;
    }
    const Fragment known = to_half(inverse);
    Block left{};
    mma_half(left, known, to_half(joining));
    mma_half(inverse, to_half(left), transposed(known));
  }
  return inverse;
}

/// Four warps call this, each with another `band` of 16 rows. It has one barrier, and needs another before
/// `tile` is used again.
__device__ __forceinline__ void invert(BlockRow& inverse, const BlockRow& gram, const float* beta, int band,
                                       SharedTile<chunk_size, chunk_size> tile) {
  const int first = band * 16;
  inverse[0] = invert_diagonal(gram[0], beta + first);
  Fragment known[blocks_per_chunk];
  known[0] = to_half(inverse[0]);

  // The tile gets the inverses of the diagonal blocks, and -A below them.
  store_fragment(tile, first, first, known[0]);
#pragma unroll
  for (int b = 1; b < blocks_per_chunk; ++b) {
    if (b > band) break;
    Block lower;
#pragma unroll
    for (int i = 0; i < Block::size; ++i) lower.value[i] = -beta[first + Block::row(i)] * gram[b].value[i];
    store_fragment(tile, first, first - 16 * b, to_half(lower));
  }
  __syncthreads();

  // T (I + A) = I gives each block of a row from those to its right.
#pragma unroll
  for (int b = 1; b < blocks_per_chunk; ++b) {
    if (b > band) break;
    const int col = first - 16 * b;
    Block sum{};
#pragma unroll
    for (int m = 0; m < b; ++m)
      mma_half(sum, known[m], load_fragment<Order::k_minor>(tile, col, first - 16 * m));
    inverse[b] = {};
    mma_half(inverse[b], to_half(sum), load_fragment<Order::k_minor>(tile, col, col));
    known[b] = to_half(inverse[b]);
  }
}

}  // namespace sheaf::cuda::delta
