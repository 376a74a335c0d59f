#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/backend.hpp"
#include "backend/job.hpp"

namespace sheaf {

/// The backends of this build, the fastest first. The last is always "portable".
std::vector<std::string> backend_names();

/// `name` may be "auto". Throws `InputError` for one that this build lacks.
std::unique_ptr<Backend> make_backend(const std::string& name, const Device& device);

/// Why this machine cannot run the build's kernels, such as a missing GPU; empty if it can.
std::string missing_hardware();
/// Throws that. Call it before making a `Device`.
void require_hardware();

/// The machine's memory, or the lower limit of a container or a batch job.
Index host_memory();

/// A world of one rank, however the program was started.
std::unique_ptr<World> single_world();

/// The ranks that `mpirun` or `srun` started, or one rank without touching MPI. Call it before the first
/// `Device`. Throws `InputError` if this build cannot join the launcher's ranks.
///
/// Where MPI already runs, they are those of `communicator`, a Fortran handle; by default all. Without
/// `on_timeout`, waits have no limit.
std::unique_ptr<Job> make_world(double timeout_seconds, const TimeoutHandler& on_timeout,
                                std::optional<int> communicator = {});

}  // namespace sheaf
