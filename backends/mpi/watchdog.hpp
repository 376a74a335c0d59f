#pragma once

#include <mpi.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "backend/job.hpp"
#include "mpi/wait.hpp"

namespace sheaf::mpi {

/// A thread on each rank that times the rank's waits. After a time-out it asks the others' watchdogs what
/// their ranks are doing, since the rank that one waits for may itself be waiting.
class Watchdog {
 public:
  /// All ranks of `job` make theirs together. Without a handler there is no thread, and nothing is timed.
  Watchdog(MPI_Comm job, double timeout_seconds, TimeoutHandler on_timeout);

  HostMark& host_mark() { return host_; }
  /// Also times a GPU's waits, and reports at once what `fault` gives, unless that is empty. Null ends both.
  void watch_device(WaitMark* mark, std::function<std::string()> fault);

  void set_timeout(double seconds) { timeout_ = seconds; }
  /// As `Job::claim_failure`, from any thread.
  void claim_failure();

 private:
  using Clock = std::chrono::steady_clock;

  void run(const std::stop_token& stop);
  void look_at_marks();
  std::string take_fault();
  void read_notices();
  void announce_start_up_work();
  void relay_work();
  std::string call_the_roll();
  void tell_others(MPI_Comm channel, int tag) const;

  int rank_ = 0;
  int size_ = 0;
  MPI_Comm notices_ = MPI_COMM_NULL;
  MPI_Comm claims_ = MPI_COMM_NULL;
  std::atomic<double> timeout_;
  TimeoutHandler on_timeout_;
  HostMark host_;
  std::mutex device_mutex_;
  WaitMark* device_ = nullptr;
  std::function<std::string()> fault_;

  // These belong to the thread.
  Wait waiting_in_ = Wait::nothing;
  Clock::time_point last_progress_ = Clock::now();
  Clock::time_point last_work_check_ = Clock::now();
  Clock::time_point last_relay_;
  double work_seconds_ = 0;
  std::vector<std::optional<Wait>> answers_;

  std::jthread thread_;
};

}  // namespace sheaf::mpi
