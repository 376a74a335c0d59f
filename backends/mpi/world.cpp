#include "mpi/world.hpp"

#include <sched.h>

#include <algorithm>
#include <cstdlib>

#include "core/error.hpp"
#include "core/runtime.hpp"
#include "mpi/host_group.hpp"
#include "mpi/staged_group.hpp"
#include "mpi/watchdog.hpp"
#include "single/world.hpp"

namespace sheaf::mpi {
namespace {

/// The cores that this rank may use, divided among the ranks that may use them too. 0 if the user has chosen.
int share_of_cores(MPI_Comm node, int ranks) {
  cpu_set_t own{};
  sched_getaffinity(0, sizeof own, &own);
  std::vector<cpu_set_t> all(ranks);
  check(MPI_Allgather(&own, sizeof own, MPI_BYTE, all.data(), sizeof own, MPI_BYTE, node),
        "sharing the cores");
  if (std::getenv("OMP_NUM_THREADS") != nullptr || std::getenv("KOKKOS_NUM_THREADS") != nullptr) return 0;
  const auto sharers = std::ranges::count_if(all, [&](cpu_set_t other) {
    CPU_AND(&other, &other, &own);
    return CPU_COUNT(&other) > 0;
  });
  return sharers == 0 ? 0 : std::max(1, CPU_COUNT(&own) / static_cast<int>(sharers));
}

}  // namespace

MpiWorld::MpiWorld(const Launch& launch) {
  int threading = 0;
  check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &threading), "starting MPI");
  if (threading < MPI_THREAD_MULTIPLE) fail("this MPI lacks MPI_THREAD_MULTIPLE; build with one that has it");
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
  MPI_Comm_size(MPI_COMM_WORLD, &size_);
  if (size_ != launch.ranks) {
    reject_input(
        "the launcher started {} ranks, but MPI sees {}; use the mpirun of the MPI that Sheaf was built "
        "with, or give srun its --mpi option",
        launch.ranks, size_);
  }

  MPI_Comm node = MPI_COMM_NULL;
  check(MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &node),
        "finding this node's ranks");
  MPI_Comm_size(node, &ranks_on_node_);
  const int threads = share_of_cores(node, ranks_on_node_);
  MPI_Comm_free(&node);

  watchdog_ = std::make_unique<Watchdog>(launch.timeout_seconds, launch.on_timeout);
  if (launch.has_device) start_kokkos(threads);
}

MpiWorld::~MpiWorld() {
  // After an error the others may never come. The launcher ends a job in which a rank has not finalized.
  if (std::uncaught_exceptions() > 0) return;
  try {
    // MPI_Finalize would wait too, but without the watchdog.
    const Waiting waiting(host_mark(), Wait::end);
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Ibarrier(MPI_COMM_WORLD, &request), "ending the job");
    wait_for(request);
  } catch (const Error&) {
    return;
  }
  watchdog_.reset();
  MPI_Finalize();
}

std::unique_ptr<Communicator> MpiWorld::group(const Device& device, const std::vector<int>& ranks) {
  const int place = place_in_group(*this, ranks);
  if (ranks.size() == 1) return make_single_group(device);
  auto on_host = make_host_group({MPI_COMM_WORLD, ranks, host_mark()}, place, static_cast<int>(ranks.size()),
                                 host_mark());
  if (Device::is_host()) return on_host;
  return stage_through_host(device, std::move(on_host));
}

std::vector<std::string> MpiWorld::gather_text(const std::string& own) {
  const Waiting waiting(host_mark(), Wait::start);
  const auto gather = [](const void* part, int bytes, void* all) {
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Iallgather(part, bytes, MPI_BYTE, all, bytes, MPI_BYTE, MPI_COMM_WORLD, &request),
          "gathering text");
    wait_for(request);
  };
  const int length = static_cast<int>(own.size());
  std::vector<int> lengths(size_);
  gather(&length, sizeof length, lengths.data());
  std::string padded = own;
  padded.resize(std::ranges::max(lengths));
  std::string all(padded.size() * size_, '\0');
  gather(padded.data(), static_cast<int>(padded.size()), all.data());

  std::vector<std::string> texts(size_);
  for (int rank = 0; rank < size_; ++rank) texts[rank] = all.substr(rank * padded.size(), lengths[rank]);
  return texts;
}

void MpiWorld::set_timeout(double seconds) { watchdog_->set_timeout(seconds); }

void MpiWorld::claim_failure() { watchdog_->claim_failure(); }

void MpiWorld::abort(int status) { MPI_Abort(MPI_COMM_WORLD, status); }

void MpiWorld::broadcast(const std::vector<int>& ranks, void* data, Index bytes) {
  Messages messages(MPI_COMM_WORLD, ranks, host_mark());
  if (rank_ == ranks.front()) {
    for (int peer = 1; peer < std::ssize(ranks); ++peer) messages.send(peer, data, bytes);
  } else {
    messages.receive(0, data, bytes);
  }
  messages.complete();
}

HostMark& MpiWorld::host_mark() { return watchdog_->host_mark(); }

void MpiWorld::watch_device(WaitMark* mark) { watchdog_->watch_device(mark); }

}  // namespace sheaf::mpi
