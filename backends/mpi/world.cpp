#include "mpi/world.hpp"

#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "backend/versions.hpp"
#include "core/error.hpp"
#include "core/runtime.hpp"
#include "mpi/host_group.hpp"
#include "mpi/staged_group.hpp"
#include "mpi/watchdog.hpp"
#include "single/world.hpp"

namespace sheaf {
namespace mpi {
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

/// Worlds that not all ranks have left. While there is one, MPI_Finalize could wait for ever; the launcher
/// ends a job in which a rank exits without it.
std::atomic<int> open_worlds = 0;

bool holds(int (*query)(int*)) {
  int answer = 0;
  query(&answer);
  return answer != 0;
}

/// MPI can start only once, so it must outlast the world that starts it.
void start_mpi() {
  if (holds(MPI_Finalized)) fail("MPI has been finalized; call Sheaf before MPI_Finalize");
  if (holds(MPI_Initialized)) return;
  int threading = 0;
  check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &threading), "starting MPI");
  std::atexit([] {
    if (open_worlds == 0 && !holds(MPI_Finalized)) MPI_Finalize();
  });
}

MPI_Comm chosen(std::optional<int> communicator) {
  return communicator ? MPI_Comm_f2c(*communicator) : MPI_COMM_WORLD;
}

}  // namespace

std::optional<int> running_ranks(std::optional<int> communicator) {
  if (!holds(MPI_Initialized) || holds(MPI_Finalized)) return std::nullopt;
  if (chosen(communicator) == MPI_COMM_NULL)
    reject_input("the communicator is MPI_COMM_NULL on this rank; only its members may call Sheaf");
  int size = 0;
  check(MPI_Comm_size(chosen(communicator), &size), "counting the ranks");
  return size;
}

MpiWorld::MpiWorld(const Launch& launch) {
  start_mpi();
  int threading = 0;
  MPI_Query_thread(&threading);
  if (launch.on_timeout && threading < MPI_THREAD_MULTIPLE)
    fail("time-outs need MPI_THREAD_MULTIPLE; use an MPI that has it, and ask MPI_Init_thread for it");
  channel_ = std::make_unique<Channel>(chosen(launch.communicator));
  ++open_worlds;
  MPI_Comm job = channel_->messages();
  MPI_Comm_rank(job, &rank_);
  MPI_Comm_size(job, &size_);
  if (size_ != launch.ranks) {
    reject_input(
        "the launcher started {} ranks, but MPI sees {}; use the mpirun of the MPI that Sheaf was built "
        "with, or give srun its --mpi option",
        launch.ranks, size_);
  }

  MPI_Comm node = MPI_COMM_NULL;
  check(MPI_Comm_split_type(job, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &node),
        "finding this node's ranks");
  MPI_Comm_size(node, &ranks_on_node_);
  const int threads = share_of_cores(node, ranks_on_node_);
  MPI_Comm_free(&node);

  watchdog_ = std::make_unique<Watchdog>(job, launch.timeout_seconds, launch.on_timeout);
  if (launch.has_device) start_kokkos(threads);
}

MpiWorld::~MpiWorld() {
  if (channel_->is_settled()) --open_worlds;
  // After an error the others may never come.
  if (has_failed() || std::uncaught_exceptions() > 0) return;
  try {
    // MPI_Finalize would wait too, but without the watchdog.
    const Waiting waiting(host_mark(), Wait::end);
    gather_from_own(" ");
  } catch (const Error&) {
    return;
  }
  watchdog_.reset();
  channel_->close();
  --open_worlds;
}

std::unique_ptr<Communicator> MpiWorld::group(const Device& device, const std::vector<int>& ranks) {
  const int place = place_in_group(*this, ranks);
  if (ranks.size() == 1) return make_single_group(device);
  auto on_host =
      make_host_group({*channel_, ranks, host_mark()}, place, static_cast<int>(ranks.size()), host_mark());
  if (Device::is_host()) return on_host;
  return stage_through_host(device, std::move(on_host));
}

// The all-gather of Bruck et al. (IEEE TPDS 8, 1997). MPI's own collectives cannot be cancelled when a rank
// fails.
std::string MpiWorld::gather_from_own(std::string own) {
  std::vector<int> ranks(size_);
  std::iota(ranks.begin(), ranks.end(), 0);
  Messages messages(*channel_, std::move(ranks), host_mark());
  const Index bytes = std::ssize(own);
  own.resize(bytes * size_);
  for (int held = 1; held < size_; held *= 2) {
    const Index more = std::min(held, size_ - held) * bytes;
    messages.receive((rank_ + held) % size_, own.data() + held * bytes, more);
    messages.send((rank_ + size_ - held) % size_, own.data(), more);
    messages.complete();
  }
  return own;
}

std::vector<std::string> MpiWorld::gather_text(const std::string& own) {
  const Waiting waiting(host_mark(), Wait::start);
  const std::size_t length = own.size();
  const std::string packed = gather_from_own({reinterpret_cast<const char*>(&length), sizeof length});
  std::vector<std::size_t> lengths(size_);
  std::memcpy(lengths.data(), packed.data(), packed.size());
  std::string padded = own;
  padded.resize(std::ranges::max(lengths));
  const std::string all = gather_from_own(padded);

  std::vector<std::string> texts(size_);
  for (int place = 0; place < size_; ++place)
    texts[(rank_ + place) % size_] = all.substr(place * padded.size(), lengths[place]);
  return texts;
}

void MpiWorld::set_timeout(double seconds) { watchdog_->set_timeout(seconds); }

std::set<std::string> MpiWorld::transports() {
  return {mpi_versions().front().number + (Device::is_host() ? "" : ", through the hosts' memory")};
}

void MpiWorld::claim_failure() { watchdog_->claim_failure(); }

void MpiWorld::abort(int status) { MPI_Abort(MPI_COMM_WORLD, status); }

void MpiWorld::leave(const std::exception& error) { channel_->leave(error); }

bool MpiWorld::has_failed() const { return channel_->has_failed(); }

void MpiWorld::broadcast(const std::vector<int>& ranks, void* data, Index bytes) {
  Messages messages(*channel_, ranks, host_mark());
  if (rank_ == ranks.front()) {
    for (int peer = 1; peer < std::ssize(ranks); ++peer) messages.send(peer, data, bytes);
  } else {
    messages.receive(0, data, bytes);
  }
  messages.complete();
}

HostMark& MpiWorld::host_mark() { return watchdog_->host_mark(); }

void MpiWorld::watch_device(WaitMark* mark, std::function<std::string()> fault) {
  watchdog_->watch_device(mark, std::move(fault));
}

}  // namespace mpi

std::vector<Version> mpi_versions() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);  // allowed before MPI_Init
  // The name and the number come first, and then up to pages of build options.
  std::string name(text.data());
  name.resize(std::min(name.size(), name.find_first_of(",\n")));
  std::ranges::replace(name, '\t', ' ');
  return {{"MPI", name}};
}

}  // namespace sheaf
