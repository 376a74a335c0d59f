#pragma once

#include <nccl.h>

#include <memory>

#include "backend/communicator.hpp"
#include "mpi/wait.hpp"

namespace sheaf::nccl {

struct Marks {
  mpi::HostMark& host;
  mpi::WaitMark& device;  ///< in host memory that the GPU can write
};

/// `communicator` and the marks outlive the group, and any graph that holds its collectives.
std::unique_ptr<Communicator> make_group(const Device& device, ncclComm_t communicator, const Marks& marks);

}  // namespace sheaf::nccl
