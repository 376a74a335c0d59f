#pragma once

#include <Kokkos_Core.hpp>

#include "core/device.hpp"

namespace sheaf {

using Exec = Kokkos::DefaultExecutionSpace;
/// Without it HIP passes a kernel of 512 bytes or more through constant memory, which a graph cannot hold.
using AsArgument = Kokkos::Experimental::WorkItemProperty::HintLightWeight_t;
using Range = Kokkos::RangePolicy<Exec, Kokkos::IndexType<Index>, AsArgument>;

inline constexpr bool exec_is_host = Kokkos::SpaceAccessibility<Exec, Kokkos::HostSpace>::accessible;

struct Device::Space {
  Exec exec;
};

inline const Exec& exec_of(const Device& device) { return device.space().exec; }

}  // namespace sheaf
