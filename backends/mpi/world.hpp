#pragma once

#include <memory>
#include <optional>

#include "backend/job.hpp"
#include "mpi/wait.hpp"

namespace sheaf::mpi {

class Channel;
class Watchdog;

struct Launch {
  int ranks = 0;  ///< as the launcher counts them, or `running_ranks`
  double timeout_seconds = 0;
  TimeoutHandler on_timeout;
  bool has_device = true;
  std::optional<int> communicator;
};

/// The size of the communicator, by default the world's, if MPI has been started.
std::optional<int> running_ranks(std::optional<int> communicator);

/// Starts MPI, and Kokkos on this rank's share of its node, unless they run. What it starts ends at exit.
class MpiWorld : public Job {
 public:
  explicit MpiWorld(const Launch& launch);
  ~MpiWorld() override;

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  std::string name() const override { return "mpi"; }
  bool can_capture() const override { return false; }
  int ranks_on_device() const override { return Device::is_host() ? ranks_on_node_ : 1; }

  std::unique_ptr<Communicator> group(const Device& device, const std::vector<int>& ranks) override;
  std::vector<std::string> gather_text(const std::string& own) override;

  void set_timeout(double seconds) override;
  std::set<std::string> transports() override;
  void claim_failure() override;
  void abort(int status) override;
  void leave(const std::exception& error) override;

  /// As `Watchdog::watch_device`.
  void watch_device(WaitMark* mark, std::function<std::string()> fault);

 protected:
  /// Copies host memory from the first of `ranks` to the others.
  void broadcast(const std::vector<int>& ranks, void* data, Index bytes);
  bool has_failed() const;
  HostMark& host_mark();
  int ranks_on_node() const { return ranks_on_node_; }

 private:
  /// The parts of all ranks, which are of one size, from this rank's on and round to the one before it.
  std::string gather_from_own(std::string own);

  int rank_ = 0;
  int size_ = 0;
  int ranks_on_node_ = 0;
  std::unique_ptr<Channel> channel_;
  std::unique_ptr<Watchdog> watchdog_;
};

}  // namespace sheaf::mpi
