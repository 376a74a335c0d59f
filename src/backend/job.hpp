#pragma once

#include <exception>
#include <functional>
#include <set>
#include <sheaf/error.hpp>
#include <string>

#include "backend/communicator.hpp"

namespace sheaf {

/// The network or another rank has failed, so the same job may well succeed another time.
class LinkError : public Error {
 public:
  using Error::Error;
};

/// Gets a message that says who waited in what and for whom, or how the network has failed. It runs on a
/// watchdog's thread while the rank's own thread is stuck, so it should end the job.
using TimeoutHandler = std::function<void(const std::string&)>;

/// The world as the program sees it, with the means to end it. It outlives every group and graph.
///
/// Its destructor waits for all ranks. After an error, call `claim_failure` and `abort` instead, or `leave`.
class Job : public World {
 public:
  /// The longest wait for other ranks. The clock stands still while any rank is computing and has not yet
  /// made its first call to a `Communicator`, so tokenizing and loading may take any time.
  virtual void set_timeout(double seconds) = 0;

  /// Of a doubtful way to start the ranks; empty if there is none.
  virtual std::string warning() const { return {}; }

  /// Call it before the first group is made, if `transports` is to be asked.
  virtual void trace_transports() {}
  /// What has carried any rank's messages so far. All ranks call it.
  virtual std::set<std::string> transports() { return {}; }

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
