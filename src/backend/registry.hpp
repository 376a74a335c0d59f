#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backend/backend.hpp"

namespace sheaf {

/// The backends of this build, the fastest first. The last is always "portable".
std::vector<std::string> backend_names();

/// `name` may be "auto". Throws `InputError` for one that this build lacks.
std::unique_ptr<Backend> make_backend(const std::string& name, const Device& device);

/// Why this machine cannot run the build's kernels, such as a missing GPU; empty if it can.
std::string missing_hardware();

}  // namespace sheaf
