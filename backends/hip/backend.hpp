#pragma once

#include <memory>
#include <string>

#include "backend/backend.hpp"

namespace sheaf {

/// What `portable` takes from AMD, in place of its plain loops.
struct HipPaths {
  bool blas = false;
  bool matrix_cores = false;
  bool graphs = false;
};

std::unique_ptr<Backend> make_portable_on_hip(const Device& device, HipPaths paths);

/// Why no GPU can be used; empty if one can.
std::string missing_hip_device();

}  // namespace sheaf
