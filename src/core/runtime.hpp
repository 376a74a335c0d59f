#pragma once

namespace sheaf {

/// Starts Kokkos unless the caller has, and ends it at exit. 0 threads means Kokkos's default.
/// Under a launcher, Kokkos deals the visible GPUs round the ranks of a node.
void start_kokkos(int host_threads = 0);

}  // namespace sheaf
