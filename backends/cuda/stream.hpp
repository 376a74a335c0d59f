#pragma once

#include "backend/backend.hpp"
#include "cuda/context.hpp"

namespace sheaf::cuda {

std::unique_ptr<Marker> make_marker(const Context& context);

/// Throws if `enqueue` does anything that a graph cannot hold, such as waiting for the device.
std::unique_ptr<Graph> capture(const Context& context, const std::function<void()>& enqueue);

}  // namespace sheaf::cuda
