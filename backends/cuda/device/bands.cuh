#pragma once

namespace sheaf::cuda {

/// The order of a matrix's tiles: down a band of rows, and then to the right. Those that run together then
/// span few rows and few columns, and find each other's lines in the L2 cache.
struct Bands {
  int down;
  int across;
  int height = 16;

  __host__ __device__ int count() const { return down * across; }

  /// How far down, and how far across.
  __device__ __forceinline__ int2 operator[](int index) const {
    const int top = index / (height * across) * height;
    const int own = index - top * across;
    const int rows = min(height, down - top);
    return {top + own % rows, own / rows};
  }
};

}  // namespace sheaf::cuda
