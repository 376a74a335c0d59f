#pragma once

#include <Kokkos_Core.hpp>

#include "core/device.hpp"

namespace sheaf {

using Exec = Kokkos::DefaultExecutionSpace;
using Range = Kokkos::RangePolicy<Exec, Kokkos::IndexType<Index>>;

inline constexpr bool exec_is_host = Kokkos::SpaceAccessibility<Exec, Kokkos::HostSpace>::accessible;

struct Device::Space {
  Exec exec;
};

inline const Exec& exec_of(const Device& device) { return device.space().exec; }

}  // namespace sheaf
