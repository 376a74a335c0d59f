#pragma once

#include <cstdint>

#include "cuda/context.hpp"

// Warp-level bf16 tensor-core matmuls (`mma.sync`), and the shared-memory tiles that feed them. Blocks are
// one-dimensional. Every loop over registers is unrolled, so that their indices are constants.

namespace sheaf::cuda {

inline constexpr int warp_size = 32;
inline constexpr unsigned all_lanes = 0xffffffffU;

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % warp_size); }

/// The shuffle tells the compiler that the value is the same in every lane.
__device__ __forceinline__ int warp_index() {
  return __shfl_sync(all_lanes, static_cast<int>(threadIdx.x / warp_size), 0);
}

/// Sums over each aligned group of `Lanes` lanes. The four lanes of a group of 4 hold one accumulator row.
template <int Lanes>
__device__ __forceinline__ float lane_sum(float value) {
#pragma unroll
  for (int step = 1; step < Lanes; step *= 2) value += __shfl_xor_sync(all_lanes, value, step);
  return value;
}

/// Sums over this lane and those below it.
template <class T>
__device__ __forceinline__ T sum_up_to_lane(T value) {
#pragma unroll
  for (int step = 1; step < warp_size; step *= 2) {
    const T below = __shfl_up_sync(all_lanes, value, step);
    if (lane_index() >= step) value += below;
  }
  return value;
}

/// Two bf16 values in one register, `low` at the lower address.
__device__ __forceinline__ std::uint32_t pack_bf16(float low, float high) {
  std::uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ float2 unpack_bf16(std::uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
}

// Shared memory is named by 32-bit addresses, as the instructions want it.

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// TMA and `wgmma` need tiles on 1,024-byte boundaries.
__device__ __forceinline__ std::uint32_t dynamic_shared() {
  extern __shared__ __align__(1024) std::byte dynamic_memory[];
  return shared_address(dynamic_memory);
}

template <class T>
__device__ __forceinline__ T& shared_at(std::uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

/// Starts a copy of 16 aligned bytes. Unless `present`, it reads nothing and writes zeros.
__device__ __forceinline__ void copy_async(std::uint32_t to, const void* from, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0)
               : "memory");
}

/// Closes this thread's current group of copies.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most `Pending` of this thread's groups are in flight. Other threads' copies need a barrier.
template <int Pending = 0>
__device__ __forceinline__ void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// A row-major bf16 matrix in shared memory, free of bank conflicts along rows and along columns.
///
/// It is stored as panels of up to 64 columns, one after the other, each with the 128-, 64- or 32-byte
/// swizzle of TMA and `wgmma`. They can use a tile whose `base` is a multiple of 1,024; here 128 is enough.
template <int Rows, int Cols>
struct SharedTile {
  static_assert(Rows % 8 == 0 && (Cols == 16 || Cols == 32 || Cols % 64 == 0));
  static constexpr int rows = Rows;
  static constexpr int cols = Cols;
  static constexpr int bytes = Rows * Cols * 2;
  static constexpr unsigned panel_cols = Cols < 64 ? Cols : 64;

  std::uint32_t base;

  __device__ __forceinline__ std::uint32_t address(unsigned row, unsigned col) const {
    const unsigned swizzle = (row % 8 * panel_cols / 64) * 16;
    return base + (col / panel_cols * Rows + row) * (panel_cols * 2) + ((col % panel_cols * 2) ^ swizzle);
  }

  /// The same for a lane's place within a block whose corner is at multiples of 16 (of 8 for the row). The
  /// terms are kept apart, so that an unrolled loop over blocks needs only four registers for addresses.
  __device__ __forceinline__ std::uint32_t address(unsigned block_row, unsigned block_col, unsigned row,
                                                   unsigned col) const {
    const unsigned within = SharedTile{0}.address(row, col) ^ (block_col % panel_cols * 2);
    return base + within + (block_col / panel_cols * Rows + block_row) * (panel_cols * 2);
  }
};

/// A 16 x 16 bf16 block across a warp, as four 8 x 8 quarters: top left, bottom left, top right, bottom
/// right. Of each, lane `l` holds row `l / 4`, columns `2 * (l % 4)` and the next.
struct Fragment {
  std::uint32_t word[4];
};

/// How a tile holds an operand. `k_major`: the summed index runs along a row, so the left operand is stored
/// as [m][k] and the right one as [n][k]. `k_minor`: they are stored as [k][m] and [k][n].
enum class Order : std::uint8_t { k_major, k_minor };

/// Four quarters, each transposed. Lanes 8 i to 8 i + 7 give the addresses of quarter i's rows.
__device__ __forceinline__ Fragment load_transposed(std::uint32_t row) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(f.word[0]), "=r"(f.word[1]), "=r"(f.word[2]), "=r"(f.word[3])
               : "r"(row)
               : "memory");
  return f;
}

/// The block of an operand at (`outer`, `k`), both multiples of 16. `outer` is m or n, and becomes the row.
template <Order order, class Tile>
__device__ __forceinline__ Fragment load_fragment(Tile tile, int outer, int k) {
  const unsigned lane = lane_index();
  Fragment f;
  if constexpr (order == Order::k_major) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(f.word[0]), "=r"(f.word[1]), "=r"(f.word[2]), "=r"(f.word[3])
                 : "r"(tile.address(outer, k, lane % 16, lane / 16 * 8))
                 : "memory");
  } else {
    f = load_transposed(tile.address(k, outer, lane % 8 + lane / 16 * 8, lane & 8));
  }
  return f;
}

/// The inverse of `load_fragment`: `k_minor` stores the block transposed.
template <Order order = Order::k_major, class Tile>
__device__ __forceinline__ void store_fragment(Tile tile, int outer, int k, const Fragment& f) {
  const unsigned lane = lane_index();
  if constexpr (order == Order::k_major) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0,%1,%2,%3};" ::"r"(f.word[0]),
                 "r"(f.word[1]), "r"(f.word[2]), "r"(f.word[3]),
                 "r"(tile.address(outer, k, lane % 16, lane / 16 * 8))
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0,%1,%2,%3};" ::"r"(f.word[0]),
                 "r"(f.word[1]), "r"(f.word[2]), "r"(f.word[3]),
                 "r"(tile.address(k, outer, lane % 8 + lane / 16 * 8, lane & 8))
                 : "memory");
  }
}

/// 16 rows of fp32 sums across a warp, in the register order that `wgmma` uses too.
template <int Cols>
struct Accumulator {
  static_assert(Cols % 16 == 0);
  static constexpr int cols = Cols;
  static constexpr int size = Cols / 2;

  float value[size];

  /// Where this lane's `value[i]` lies. Each even `i` and the next are neighbours in a row.
  __device__ __forceinline__ static int row(int i) { return lane_index() / 4 + (i & 2) * 4; }
  __device__ __forceinline__ static int col(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + (i & 1); }

  /// Columns `col` to `col + 15`, rounded to bf16: the left operand of a further matmul, or a block to
  /// store.
  __device__ __forceinline__ Fragment fragment(int col) const {
    Fragment f;
#pragma unroll
    for (int j = 0; j < 4; ++j) f.word[j] = pack_bf16(value[col / 2 + 2 * j], value[col / 2 + 2 * j + 1]);
    return f;
  }
};

/// sum[0..3] += a (16 x 16) times b (16 x 8, in two registers).
__device__ __forceinline__ void mma(float* sum, const Fragment& a, std::uint32_t b0, std::uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), "r"(b1));
}

/// sum[m][col + n] += Σ_k a[m][k] b[n][k], for one block each.
template <int Cols>
__device__ __forceinline__ void mma(Accumulator<Cols>& sum, int col, const Fragment& a, const Fragment& b) {
  mma(sum.value + col / 2, a, b.word[0], b.word[2]);
  mma(sum.value + col / 2 + 4, a, b.word[1], b.word[3]);
}

/// One step of 16 along k: sum += a times the right operand's columns from `n` on.
template <Order b_order, int Cols, class Tile>
__device__ __forceinline__ void multiply_step(Accumulator<Cols>& sum, const Fragment& a, Tile b, int n,
                                              int k) {
#pragma unroll
  for (int col = 0; col < Cols; col += 16) mma(sum, col, a, load_fragment<b_order>(b, n + col, k));
}

/// sum += (rows `m` to `m + 15` of a) times (columns from `n` on of b), over the whole depth of `a`.
template <Order a_order, Order b_order, int Cols, class TileA, class TileB>
__device__ __forceinline__ void multiply_tiles(Accumulator<Cols>& sum, TileA a, int m, TileB b, int n) {
  constexpr int depth = a_order == Order::k_major ? TileA::cols : TileA::rows;
#pragma unroll
  for (int k = 0; k < depth; k += 16) multiply_step<b_order>(sum, load_fragment<a_order>(a, m, k), b, n, k);
}

/// Rounds `sum` to bf16 and stores it at (`outer`, `k`) as `store_fragment` does.
template <Order order = Order::k_major, class Tile, int Cols>
__device__ __forceinline__ void store_accumulator(Tile tile, int outer, int k, const Accumulator<Cols>& sum) {
#pragma unroll
  for (int col = 0; col < Cols; col += 16) store_fragment<order>(tile, outer, k + col, sum.fragment(col));
}

}  // namespace sheaf::cuda
