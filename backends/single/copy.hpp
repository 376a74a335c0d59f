#pragma once

#include "core/device.hpp"

namespace sheaf {

/// Enqueues a kernel that copies device memory of any size and alignment, unless it is in place.
void copy_on_device(const Device& device, void* to, const void* from, Index bytes);

}  // namespace sheaf
