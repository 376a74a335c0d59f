#pragma once

#include <memory>

#include "backend/communicator.hpp"
#include "mpi/messages.hpp"

namespace sheaf::mpi {

/// Collectives on host memory. Each has finished when it returns.
std::unique_ptr<Communicator> make_host_group(Messages messages, int rank, int size, HostMark& mark);

}  // namespace sheaf::mpi
