#pragma once

#include <cstdint>

#include "core/device.hpp"
#include "core/matrix.hpp"

namespace sheaf {

struct CrossEntropy {
  Matrix logits;                          ///< from an `Arena`, so that rows are aligned and padded
  const std::int32_t* targets = nullptr;  ///< [rows]; negative for none
  float* losses = nullptr;                ///< [rows]; 0 where there is no target
  /// One value on the device. If given, the logits turn into the gradient of scale × Σ losses.
  const float* scale = nullptr;
};

void cross_entropy(const Device& device, const CrossEntropy& args);

}  // namespace sheaf
