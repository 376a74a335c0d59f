#pragma once

#include "cuda/delta/lines.cuh"

namespace sheaf::cuda::delta {

/// One value head of one chunk, or nothing if the span is empty.
struct Place {
  int chunk;
  Span span;
  int head;

  __device__ __forceinline__ bool exists() const { return span.length > 0; }
};

/// A thread's part of one head of a chunk: eight channels of some consecutive rows. It also has slots of 16
/// bytes in shared memory, where its inputs arrive without taking registers or a barrier.
template <int Size>
struct Strip {
  static constexpr int lanes = Size / 8;  ///< of one row
  static constexpr int rows = 4;
  static constexpr int count = chunk_size / rows * lanes;  ///< of a chunk's strips
  static constexpr int slot_count = 14;                    ///< the most that either scan needs
  static constexpr int slot_stride = count * 16;
  static constexpr int slot_bytes = slot_count * slot_stride;

  int number = static_cast<int>(threadIdx.x % count);
  int first_row = number / lanes * rows;
  int col = static_cast<int>(threadIdx.x % lanes) * 8;
  std::uint32_t slots;

  __device__ __forceinline__ explicit Strip(std::uint32_t memory) : slots(memory + number * 16) {}

  __device__ __forceinline__ Lines of(const MatrixOf<Bf16>& matrix, Span span, int head) const {
    return Lines::of(matrix, span.first_row + first_row, head * Size + col, span.length - first_row);
  }

  __device__ __forceinline__ Packed<8>& of(SharedTile<chunk_size, Size> tile, int r) const {
    return shared_at<Packed<8>>(tile.address(first_row + r, col));
  }

  __device__ __forceinline__ std::uint32_t address(int slot) const { return slots + slot * slot_stride; }

  /// Rows past the chunk's length arrive as zeros.
  __device__ __forceinline__ void fetch(int slot, const Lines& lines, int r, bool exists = true) const {
    copy_async(address(slot), lines.row(r), exists && r < lines.count);
  }

  template <class T = Packed<8>>
  __device__ __forceinline__ T& slot(int index) const {
    return shared_at<T>(address(index));
  }

  /// A slot of the strip with number `other`.
  template <class T>
  __device__ __forceinline__ const T& slot_of(int other, int index) const {
    return shared_at<T>(address(index) + (other - number) * 16);
  }

  __device__ __forceinline__ void copy_out(SharedTile<chunk_size, Size> tile, const Lines& to) const {
    Packed<8> values[rows];
#pragma unroll
    for (int r = 0; r < rows; ++r) values[r] = of(tile, r);
#pragma unroll
    for (int r = 0; r < rows; ++r) to.store(r, values[r]);
  }
};

}  // namespace sheaf::cuda::delta
