#pragma once

#include "checkpoint/slices.hpp"
#include "kernels/weights.hpp"

namespace sheaf {

/// A block of stored values, and its place on the device.
struct Upload {
  TensorBlockReader read;
  TensorBlock from;
  MasterWeights to;  ///< with as many rows and columns
  /// In place of those three: work for the calling thread, after the uploads before and ahead of those after.
  std::function<void()> then;
};

/// Reads on several threads, through a few buffers of staging memory. Returns once all is on the device.
void upload_all(const Device& device, std::span<const Upload> uploads);

}  // namespace sheaf
