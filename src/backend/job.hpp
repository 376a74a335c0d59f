#pragma once

#include <exception>
#include <functional>
#include <string>

#include "backend/communicator.hpp"

namespace sheaf {

/// Gets a message that says who waited in what, and for whom. It runs on a watchdog's thread while the
/// rank's own thread is stuck, so it should end the job.
using TimeoutHandler = std::function<void(const std::string&)>;

/// The world as the program sees it, with the means to end it. It outlives every group and graph.
///
/// Its destructor waits for all ranks. After an error, call `claim_failure` and `abort` instead, or `leave`.
class Job : public World {
 public:
  /// The longest wait for other ranks. The clock stands still while any rank is computing and has not yet
  /// made its first call to a `Communicator`, so tokenizing and loading may take any time.
  virtual void set_timeout(double seconds) = 0;

  /// Call this before reporting a failure. Of the ranks that fail together, one returns; the others wait
  /// here for its `abort`, and return only if that does not come.
  virtual void claim_failure() = 0;

  /// Ends all ranks with this exit status. Returns only in a job of one rank.
  virtual void abort(int status) = 0;

  /// Ends this rank's part in the job, and lets the process live. The others throw `error` from their next
  /// wait for a host; one that waits inside NCCL does not learn of it.
  virtual void leave(const std::exception& error) = 0;
};

}  // namespace sheaf
