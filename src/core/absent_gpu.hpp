#pragma once

#include "core/device.hpp"

namespace sheaf {

/// Stands for a GPU that is not here, so that a run can be planned for it in any build. It does not start
/// Kokkos, and only its `concurrency` may be called.
const Device& absent_gpu();

/// For choices that a plan must make as the run would.
inline bool is_gpu(const Device& device) { return !Device::is_host() || &device == &absent_gpu(); }

}  // namespace sheaf
