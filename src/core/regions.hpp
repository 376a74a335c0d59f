#pragma once

namespace sheaf {

// Kokkos Tools' regions, for files that do not include Kokkos.
void push_kokkos_region(const char* label);
void pop_kokkos_region();

}  // namespace sheaf
