#pragma once

#include <memory>
#include <string>

#include "backend/backend.hpp"
#include "cuda/context.hpp"

namespace sheaf {

std::unique_ptr<Backend> make_cuda_backend(const Device& device);

/// `portable`, with cuBLAS and graphs.
std::unique_ptr<Backend> make_portable_on_cuda(const Device& device);

/// The backend without MXFP8, and with only our own attention and experts, as it has been tested on an H100.
/// Null on Hopper, where nothing else runs.
std::unique_ptr<Backend> make_cuda_fallback(const Device& device);

/// Why no GPU can be used; empty if one can.
std::string missing_cuda_device();

namespace cuda {

/// Tests change the context, to reach the paths of another GPU.
std::unique_ptr<Backend> make_backend(const Device& device, const Context& context);

/// The stream and the GPU behind `device`.
Context context_of(const Device& device);

}  // namespace cuda
}  // namespace sheaf
