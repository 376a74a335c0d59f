#include "nccl/world.hpp"

#include <algorithm>
#include <cstdlib>

#include "backend/operation.hpp"
#include "backend/versions.hpp"
#include "core/error.hpp"
#include "cuda/context.hpp"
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

/// Keeps its communicators to the end: destroying one waits for every graph that uses it, and the members of
/// a group must agree on whether theirs exists.
class NcclWorld final : public mpi::MpiWorld {
 public:
  explicit NcclWorld(const mpi::Launch& launch) : MpiWorld(launch) {
    void* memory = nullptr;
    cuda::check(cudaHostAlloc(&memory, sizeof(mpi::WaitMark), cudaHostAllocMapped), "allocating a mark");
    device_mark_ = new (memory) mpi::WaitMark;
    watch_device(device_mark_);
    const std::string own = identity_of_gpu();
    ranks_on_gpu_ = static_cast<int>(std::ranges::count(gather_text(own), own));
  }

  ~NcclWorld() override {
    const mpi::Waiting waiting(host_mark(), mpi::Wait::end);
    const auto end = has_failed() ? ncclCommAbort : ncclCommDestroy;
    for (const Shared& shared : communicators_) end(shared.communicator);
    watch_device(nullptr);
    cudaFreeHost(device_mark_);
  }

  NcclWorld(const NcclWorld&) = delete;
  NcclWorld& operator=(const NcclWorld&) = delete;

  std::string name() const override { return "nccl"; }
  bool can_capture() const override { return true; }
  int ranks_on_device() const override { return ranks_on_gpu_; }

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
    config.maxCTAs = message_multiprocessors;
    check(ncclCommInitRankConfig(&communicator, static_cast<int>(ranks.size()), id, place, &config),
          "making a group");
    communicators_.push_back({ranks, communicator});
    return communicator;
  }

  std::vector<Shared> communicators_;  ///< in the order of their making, which all ranks share
  mpi::WaitMark* device_mark_ = nullptr;
  int ranks_on_gpu_ = 1;
};

}  // namespace
}  // namespace nccl

std::unique_ptr<Job> make_nccl_world(const mpi::Launch& launch) {
  return std::make_unique<nccl::NcclWorld>(launch);
}

std::vector<Version> nccl_versions() {
  int number = 0;
  ncclGetVersion(&number);
  return {{"NCCL", dotted_version(number)}};
}

}  // namespace sheaf
