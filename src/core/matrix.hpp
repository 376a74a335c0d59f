#pragma once

#include "core/scalar.hpp"

namespace sheaf {

/// A typed, row-major window on device memory, for use inside kernels.
template <class T>
struct MatrixOf {
  T* data = nullptr;
  Index rows = 0;
  Index cols = 0;
  Index stride = 0;

  SHEAF_INLINE T* row(Index r) const { return data + r * stride; }
  SHEAF_INLINE T& operator()(Index r, Index c) const { return data[r * stride + c]; }
};

/// A row-major window on device memory whose scalar type is known at run time. It owns nothing.
struct Matrix {
  void* data = nullptr;
  DType type = DType::f32;
  Index rows = 0;
  Index cols = 0;
  Index stride = 0;  ///< elements from one row to the next

  explicit operator bool() const { return data != nullptr; }

  template <class T>
  MatrixOf<T> as() const {
    return {static_cast<T*>(data), rows, cols, stride};
  }

  Matrix row_range(Index first, Index count) const {
    return {advanced(first * stride), type, count, cols, stride};
  }

  Matrix col_range(Index first, Index count) const { return {advanced(first), type, rows, count, stride}; }

 private:
  void* advanced(Index elements) const { return static_cast<std::byte*>(data) + elements * size_of(type); }
};

}  // namespace sheaf
