#pragma once

#include "core/kokkos.hpp"

namespace sheaf {

/// A device whose queue is the caller's instance.
std::unique_ptr<Device> device_on(const Exec& exec);

}  // namespace sheaf
