#include "backend/registry.hpp"

#include <fmt/ranges.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "backend/profiling.hpp"
#include "backend/versions.hpp"
#include "core/error.hpp"
#include "core/regions.hpp"
#include "portable/backend.hpp"
#include "portable/host_memory.hpp"
#include "single/world.hpp"
#ifdef SHEAF_WITH_CPU
#include "cpu/backend.hpp"
#endif
#ifdef SHEAF_WITH_CUDA
#include "check/self_test.hpp"
#include "cuda/backend.hpp"
#include "cuda/nvtx.hpp"
#endif
#ifdef SHEAF_WITH_HIP
#include "check/self_test.hpp"
#include "hip/backend.hpp"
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

#if defined(SHEAF_WITH_CUDA) && !defined(SHEAF_WITHOUT_CUDA_KERNELS)
std::unique_ptr<Backend> make_self_tested_cuda(const Device& device) {
  std::unique_ptr<Backend> fallback = make_cuda_fallback(device);
  if (!fallback) return make_cuda_backend(device);
  return check::with_self_test(make_cuda_backend(device), std::move(fallback));
}
#endif

#ifdef SHEAF_WITH_HIP
/// Each path is first held to the plain loops, once in a process.
std::unique_ptr<Backend> make_self_tested_hip(const Device& device) {
  if (device.is_absent()) return make_portable_backend(device);
  const auto holds = [&](HipPaths tried) {
    return check::fault_of_operations(*make_portable_on_hip(device, tried), *make_portable_on_hip(device, {}))
        .empty();
  };
  static const bool blas = holds({.blas = true});
  static const bool matrix_cores = holds({.matrix_cores = true});
  static const bool graphs = holds({blas, matrix_cores, true});
  return make_portable_on_hip(device, {blas, matrix_cores, graphs});
}
#endif

constexpr Entry entries[] = {
#if defined(SHEAF_WITH_CUDA) && !defined(SHEAF_WITHOUT_CUDA_KERNELS)
    {"cuda", make_self_tested_cuda},
#endif
#ifdef SHEAF_WITH_CPU
    {"cpu", make_cpu_backend},
#endif
#ifdef SHEAF_WITH_CUDA
    {"portable", make_portable_on_cuda},
#elif defined(SHEAF_WITH_HIP)
    {"portable", make_self_tested_hip},
#else
    {"portable", make_portable_backend},
#endif
};

constexpr std::array version_lists{
    portable_versions,
#ifdef SHEAF_WITH_CPU
    cpu_versions,
#endif
#ifdef SHEAF_WITH_CUDA
    cuda_versions,
#endif
#ifdef SHEAF_WITH_HIP
    hip_versions,
#endif
#ifdef SHEAF_WITH_MPI
    mpi_versions,
#endif
#ifdef SHEAF_WITH_NCCL
    nccl_versions,
#endif
};

void push_range(const char* label) {
  push_kokkos_region(label);
#ifdef SHEAF_WITH_CUDA
  cuda::push_nvtx_range(label);
#endif
}

/// What a user types in the shell of `srun -n 8 --pty bash` inherits that step's variables. A task of a step
/// within it has no terminal, and one that `--pty` starts itself leads its session.
bool is_typed_in_a_step() {
  return std::getenv("SLURM_PTY_PORT") != nullptr && ::getsid(0) != ::getpid() &&
         (::isatty(STDIN_FILENO) != 0 || ::isatty(STDERR_FILENO) != 0);
}

/// Slurm comes last, since `mpirun` starts its daemons through it. Its SLURM_NTASKS is no sign of a launcher:
/// a batch script has that too.
int launched_ranks() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE"}) {
    if (const char* value = std::getenv(name)) return std::atoi(value);
  }
  const char* const tasks = std::getenv("SLURM_STEP_NUM_TASKS");
  return tasks != nullptr && !is_typed_in_a_step() ? std::atoi(tasks) : 1;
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
#elif defined(SHEAF_WITH_HIP)
  return missing_hip_device();
#else
  return {};
#endif
}

void require_hardware() {
  if (const std::string missing = missing_hardware(); !missing.empty()) fail("{}", missing);
}

Index host_memory() { return host_memory_bytes(); }

std::string sheaf_version() { return SHEAF_VERSION; }

std::vector<Version> build_versions() {
  std::vector<Version> all{{"Sheaf", sheaf_version()}, {"compiler", SHEAF_COMPILER}};
  for (const auto list : version_lists) {
    for (const Version& version : list()) all.push_back(version);
  }
  return all;
}

std::string version_line() {
  std::vector<std::string> all;
  for (const auto& [name, number] : build_versions()) all.push_back(fmt::format("{}: {}", name, number));
  return fmt::format("{} ({})", sheaf_version(), fmt::join(all.begin() + 1, all.end(), ", "));
}

ProfilerRange::ProfilerRange(const char* label) { push_range(label); }

ProfilerRange::ProfilerRange(const char* module, Index number, const char* action) {
  std::array<char, 64> label{};
  fmt::format_to_n(label.data(), label.size() - 1, "Sheaf::{}{}::{}", module, number, action);
  push_range(label.data());
}

ProfilerRange::~ProfilerRange() {
#ifdef SHEAF_WITH_CUDA
  cuda::pop_nvtx_range();
#endif
  pop_kokkos_region();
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
