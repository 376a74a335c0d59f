#pragma once

#include <cstdint>

#include "core/device.hpp"

namespace sheaf {

/// Some of a microbatch's rows, side by side.
struct PickedRows {
  const std::int32_t* rows = nullptr;  ///< [count]; -1 for padding
  Index count = 0;
  std::int32_t* targets = nullptr;  ///< [count]
  std::int32_t* places = nullptr;   ///< for each row of the microbatch, its place in `rows`, or -1
};

/// Fills in `picked.targets` and `picked.places`, from the targets of all `rows` rows.
void pick_targets(const Device& device, const std::int32_t* targets, Index rows, const PickedRows& picked);

}  // namespace sheaf
