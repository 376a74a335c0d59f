#include <Kokkos_Core.hpp>

#include "core/regions.hpp"

namespace sheaf {

void push_kokkos_region(const char* label) {
  // Kokkos takes a `std::string`, which would allocate.
  if (Kokkos::Tools::profileLibraryLoaded()) Kokkos::Profiling::pushRegion(label);
}

void pop_kokkos_region() { Kokkos::Profiling::popRegion(); }

}  // namespace sheaf
