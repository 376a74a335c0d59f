#pragma once

#include "core/scalar.hpp"

namespace sheaf {

/// A matrix whose element (row, col) is a tensor's `first + row × stride + col`.
struct TensorBlock {
  Index first = 0;
  Index rows = 0;
  Index cols = 0;
  Index stride = 0;

  Index end() const { return first + (rows - 1) * stride + cols; }
  /// The same elements, in one row if they lie together.
  TensorBlock joined() const {
    return stride == cols ? TensorBlock{first, 1, rows * cols, rows * cols} : *this;
  }
};

}  // namespace sheaf
