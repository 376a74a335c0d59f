#include "core/kokkos.hpp"
#include "cuda/backend.hpp"

namespace sheaf::cuda {

Context context_of(const Device& device) { return {{}, exec_of(device).hip_stream()}; }

}  // namespace sheaf::cuda
