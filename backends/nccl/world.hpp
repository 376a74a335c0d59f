#pragma once

#include "mpi/world.hpp"

namespace sheaf {

/// NCCL between the GPUs, and MPI for all that passes between the hosts.
std::unique_ptr<Job> make_nccl_world(const mpi::Launch& launch);

}  // namespace sheaf
