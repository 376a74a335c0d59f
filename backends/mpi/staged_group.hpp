#pragma once

#include <memory>

#include "backend/communicator.hpp"

namespace sheaf::mpi {

/// Collectives on any device's memory, from a group that reaches only the host's. Each one fences.
std::unique_ptr<Communicator> stage_through_host(const Device& device, std::unique_ptr<Communicator> on_host);

}  // namespace sheaf::mpi
