#pragma once

#include "backend/backend.hpp"

namespace sheaf {

struct GpuModel {
  std::string name;
  Index memory_bytes = 0;
  int compute_capability = 0;  ///< 0 unless it is NVIDIA's
  int multiprocessors = 0;
  double speed = 1;  ///< over an H100's
};

/// The backend `name`, or "auto", as it would be on `gpu`, in any build. Its operations have their sizes
/// and cannot run. Throws `InputError` if that GPU has no such backend.
std::unique_ptr<Backend> project_backend(const std::string& name, const GpuModel& gpu);

}  // namespace sheaf
