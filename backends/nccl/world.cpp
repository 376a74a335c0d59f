#include "nccl/world.hpp"

#include <fmt/ranges.h>
#include <strings.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <sstream>

#include "backend/operation.hpp"
#include "backend/versions.hpp"
#include "core/error.hpp"
#include "cuda/context.hpp"
#include "nccl/faults.hpp"
#include "nccl/group.hpp"
#include "single/world.hpp"

namespace sheaf {
namespace nccl {
namespace {

std::string identity_of_gpu() {
  int ordinal = 0;
  cudaDeviceProp gpu{};
  cuda::check(cudaGetDevice(&ordinal), "finding the GPU");
  cuda::check(cudaGetDeviceProperties(&gpu, ordinal), "describing the GPU");
  return {gpu.uuid.bytes, sizeof gpu.uuid.bytes};
}

/// NCCL reads these once, at their first use. The user's own values stay.
void set_defaults() {
  // NCCL 2.28 to 2.30 can hang in a graph that mixes small and large all-gathers from registered buffers.
  ::setenv("NCCL_GRAPH_REGISTER", "0", 0);
  // Sums in the NVLink switches need not repeat bit for bit.
  ::setenv("NCCL_NVLS_ENABLE", "0", 0);
}

/// From a line such as "Channel 00/0 : 0[0] -> 8[0] [send] via NET/IB/3/GDRDMA", without the device's number.
std::string transport_in(const std::string& line) {
  const std::size_t via = line.find(" via ");
  if (via == std::string::npos || line.find("Channel ") == std::string::npos) return {};
  std::istringstream words(line.substr(via + 5));
  std::string transport;
  for (std::string word; std::getline(words, word, '/');) {
    if (word.find_first_not_of("0123456789()[]") != std::string::npos)
      transport += (transport.empty() ? "" : "/") + word;
  }
  return transport;
}

/// Keeps its communicators to the end: destroying one waits for every graph that uses it, and the members of
/// a group must agree on whether theirs exists.
class NcclWorld final : public mpi::MpiWorld {
 public:
  explicit NcclWorld(const mpi::Launch& launch) : MpiWorld(launch) {
    void* memory = nullptr;
    cuda::check(cudaHostAlloc(&memory, sizeof(mpi::WaitMark), cudaHostAllocMapped), "allocating a mark");
    device_mark_ = new (memory) mpi::WaitMark;
    const std::string own = identity_of_gpu();
    ranks_on_gpu_ = static_cast<int>(std::ranges::count(gather_text(own), own));
    watch_device(device_mark_, [this] { return fault(); });
  }

  ~NcclWorld() override {
    const mpi::Waiting waiting(host_mark(), mpi::Wait::end);
    {
      const std::lock_guard lock(mutex_);
      is_ending_ = true;
    }
    const auto end = has_failed() ? ncclCommAbort : ncclCommDestroy;
    for (const Shared& shared : communicators_) end(shared.communicator);
    watch_device(nullptr, nullptr);
    forget_faults();
    cudaFreeHost(device_mark_);
  }

  NcclWorld(const NcclWorld&) = delete;
  NcclWorld& operator=(const NcclWorld&) = delete;

  std::string name() const override { return "nccl"; }
  bool can_capture() const override { return true; }
  int ranks_on_device() const override { return ranks_on_gpu_; }

  std::string warning() const override {
    int gpus = 0;
    cudaGetDeviceCount(&gpus);
    if (gpus != 1 || ranks_on_node() == 1 || ranks_on_gpu_ > 1) return {};
    return "each rank sees only its own GPU, so NCCL may fail with \"invalid device ordinal\" or go without "
           "NVLink. Under Slurm, give --gpus-per-node and not --gpus-per-task, or add --gpu-bind=none";
  }

  /// Only NCCL's log names them. It goes to a file in memory, unless the user has asked for it.
  void trace_transports() override {
    const char* const level = std::getenv("NCCL_DEBUG");
    if (level != nullptr && ::strcasecmp(level, "WARN") != 0 && ::strcasecmp(level, "VERSION") != 0) return;
    log_ = fmt::format("/proc/self/fd/{}", ::memfd_create("nccl", MFD_CLOEXEC));
    ::setenv("NCCL_DEBUG", "INFO", 1);
    ::setenv("NCCL_DEBUG_SUBSYS", "INIT", 1);
    ::setenv("NCCL_DEBUG_FILE", log_.c_str(), 1);
  }

  std::set<std::string> transports() override {
    std::set<std::string> found;
    std::ifstream log(log_);
    for (std::string line; std::getline(log, line);) found.insert(transport_in(line));
    for (const std::string& text : gather_text(fmt::format("{}", fmt::join(found, "\n")))) {
      std::istringstream lines(text);
      for (std::string line; std::getline(lines, line);) found.insert(line);
    }
    found.erase("");
    return found.empty() ? std::set<std::string>{"as in the log of NCCL_DEBUG=INFO"} : found;
  }

  std::unique_ptr<Communicator> group(const Device& device, const std::vector<int>& ranks) override {
    const int place = place_in_group(*this, ranks);
    if (ranks.size() == 1) return make_single_group(device);
    const auto known = std::ranges::find(communicators_, ranks, &Shared::ranks);
    ncclComm_t communicator = known != communicators_.end() ? known->communicator : connect(ranks, place);
    return make_group(device, communicator, {host_mark(), *device_mark_});
  }

 private:
  struct Shared {
    std::vector<int> ranks;
    ncclComm_t communicator;
  };

  std::string fault() {
    const std::lock_guard lock(mutex_);
    if (is_ending_) return {};
    for (const Shared& shared : communicators_) {
      if (std::string text = fault_of(shared.communicator); !text.empty()) return text;
    }
    return unreported_fault();
  }

  ncclComm_t connect(const std::vector<int>& ranks, int place) {
    if (ranks_on_gpu_ > 1 && std::getenv("NCCL_HOSTID") == nullptr) {
      reject_input("{} ranks share one GPU; start at most one rank for each GPU of a node", ranks_on_gpu_);
    }
    const mpi::Waiting waiting(host_mark(), mpi::Wait::group);
    ncclUniqueId id{};
    if (place == 0) check(ncclGetUniqueId(&id), "naming a group");
    broadcast(ranks, &id, sizeof id);
    ncclComm_t communicator = nullptr;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
#ifndef __HIP_PLATFORM_AMD__  // there no compute runs beside messages
    config.maxCTAs = message_multiprocessors;
#endif
    check(ncclCommInitRankConfig(&communicator, static_cast<int>(ranks.size()), id, place, &config),
          "making a group");
    const std::lock_guard lock(mutex_);
    communicators_.push_back({ranks, communicator});
    return communicator;
  }

  std::mutex mutex_;  ///< for the next two, which the watchdog reads
  bool is_ending_ = false;
  std::vector<Shared> communicators_;  ///< in the order of their making, which all ranks share
  mpi::WaitMark* device_mark_ = nullptr;
  int ranks_on_gpu_ = 1;
  std::string log_;
};

}  // namespace
}  // namespace nccl

std::unique_ptr<Job> make_nccl_world(const mpi::Launch& launch) {
  nccl::set_defaults();  // before MPI starts any thread
  return std::make_unique<nccl::NcclWorld>(launch);
}

std::vector<Version> nccl_versions() {
  int number = 0;
  ncclGetVersion(&number);
  return {{"NCCL", dotted_version(number)}};
}

}  // namespace sheaf
