#include "core/kokkos.hpp"
#include "cuda/backend.hpp"

namespace sheaf::cuda {

Context context_of(const Device& device) {
  const Kokkos::Cuda& exec = exec_of(device);
  const cudaDeviceProp& gpu = exec.cuda_device_prop();
  return {exec.cuda_stream(), gpu.multiProcessorCount, 10 * gpu.major + gpu.minor};
}

}  // namespace sheaf::cuda
