#include "backend/registry.hpp"

#include <fmt/format.h>

#include <cstdlib>

#include "core/error.hpp"
#include "portable/backend.hpp"
#include "single/world.hpp"
#ifdef SHEAF_WITH_CPU
#include "cpu/backend.hpp"
#endif
#ifdef SHEAF_WITH_CUDA
#include "cuda/backend.hpp"
#endif
#ifdef SHEAF_WITH_MPI
#include "mpi/world.hpp"
#endif
#ifdef SHEAF_WITH_NCCL
#include "nccl/world.hpp"
#endif

namespace sheaf {
namespace {

struct Entry {
  const char* name;
  std::unique_ptr<Backend> (*make)(const Device&);
};

constexpr Entry entries[] = {
#ifdef SHEAF_WITH_CUDA
    {"cuda", make_cuda_backend},
#endif
#ifdef SHEAF_WITH_CPU
    {"cpu", make_cpu_backend},
#endif
    {"portable", make_portable_backend},
};

/// Slurm comes last, since `mpirun` starts its daemons through it. Its SLURM_NTASKS is no sign of a launcher:
/// a batch script has that too.
int launched_ranks() {
  for (const char* name :
       {"OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (const char* value = std::getenv(name)) return std::atoi(value);
  }
  return 1;
}

}  // namespace

std::vector<std::string> backend_names() {
  std::vector<std::string> names;
  for (const Entry& entry : entries) names.emplace_back(entry.name);
  return names;
}

std::unique_ptr<Backend> make_backend(const std::string& name, const Device& device) {
  for (const Entry& entry : entries) {
    if (name == entry.name || name == "auto") return entry.make(device);
  }
  reject_input("this build has no backend '{}'; set `backend` to one of: auto, {}", name,
               fmt::join(backend_names(), ", "));
}

std::string missing_hardware() {
#ifdef SHEAF_WITH_CUDA
  return missing_cuda_device();
#else
  return {};
#endif
}

void require_hardware() {
  if (const std::string missing = missing_hardware(); !missing.empty()) fail("{}", missing);
}

std::unique_ptr<World> single_world() { return make_single_world(); }

std::unique_ptr<Job> make_world([[maybe_unused]] double timeout_seconds,
                                [[maybe_unused]] const TimeoutHandler& on_timeout,
                                std::optional<int> communicator) {
#ifdef SHEAF_WITH_MPI
  const std::optional<int> running = mpi::running_ranks(communicator);
#else
  const std::optional<int> running;
#endif
  if (communicator && !running)
    reject_input("a communicator needs a build of Sheaf with MPI, and a program that has started MPI");
  const int ranks = running.value_or(launched_ranks());
  if (ranks <= 1) return make_single_world();
#ifdef SHEAF_WITH_MPI
  // Missing hardware is for the caller to report, once it has a job to end.
  const mpi::Launch launch{ranks, timeout_seconds, on_timeout, missing_hardware().empty(), communicator};
#ifdef SHEAF_WITH_NCCL
  if (launch.has_device) return make_nccl_world(launch);
#endif
  return std::make_unique<mpi::MpiWorld>(launch);
#else
  reject_input("the launcher started {} ranks, but this build has no MPI; start one rank, or build with MPI",
               ranks);
#endif
}

}  // namespace sheaf
