#pragma once

#include "backend/projection.hpp"

namespace sheaf {

std::unique_ptr<Backend> project_cuda_backend(const GpuModel& gpu);
std::unique_ptr<Backend> project_portable_backend(const GpuModel& gpu);

}  // namespace sheaf
