#pragma once

namespace sheaf::cuda {

// Ranges for Nsight, which also sees the kernels that do not go through Kokkos.
void push_nvtx_range(const char* label);
void pop_nvtx_range();

}  // namespace sheaf::cuda
