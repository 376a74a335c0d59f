#include "portable/versions.hpp"

#include <KokkosKernels_config.h>

#include <Kokkos_Macros.hpp>

namespace sheaf {

std::vector<Version> portable_versions() {
  return {{"Kokkos", dotted_version(KOKKOS_VERSION)},
          {"Kokkos Kernels", dotted_version(KOKKOSKERNELS_VERSION)}};
}

}  // namespace sheaf
