#pragma once

#include <mpi.h>

#include <optional>
#include <string>
#include <vector>

#include "core/scalar.hpp"
#include "mpi/channel.hpp"
#include "mpi/wait.hpp"

namespace sheaf::mpi {

void check(int status, const char* what);

struct Arrival {
  int source;
  int tag;
  std::string bytes;
};

/// Any one message that has arrived. It ignores errors, since it serves jobs that are failing.
std::optional<Arrival> take_arrival(MPI_Comm communicator);

/// Messages of any size among the ranks of a group, in host memory. Empty ones are not sent.
///
/// A group is a tag on the job's communicator, so making one costs nothing and cannot block. Each call
/// throws if another rank has left the job.
class Messages {
 public:
  /// `ranks` are those of `job`; peers are positions in that list.
  Messages(Channel& job, std::vector<int> ranks, HostMark& mark);

  void send(int peer, const void* data, Index bytes);
  void receive(int peer, void* data, Index bytes);
  /// Waits for all that was posted.
  void complete();

 private:
  struct Posted {
    MPI_Request request;
    int source;  ///< -1 for a send
    int bytes;
  };

  /// Polls, and sleeps more the longer it has waited, so that an idle rank leaves its core to others.
  MPI_Status wait_for(MPI_Request& request);
  void check_peers();

  Channel& job_;
  std::vector<int> ranks_;
  HostMark& mark_;
  int tag_ = 0;
  std::vector<Posted> posted_;
};

}  // namespace sheaf::mpi
