#pragma once

#include <memory>
#include <string>

#include "backend/backend.hpp"
#include "cuda/context.hpp"

namespace sheaf {

std::unique_ptr<Backend> make_cuda_backend(const Device& device);

/// Why no GPU can be used; empty if one can.
std::string missing_cuda_device();

namespace cuda {

/// The stream and the GPU behind `device`.
Context context_of(const Device& device);

}  // namespace cuda
}  // namespace sheaf
