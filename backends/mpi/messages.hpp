#pragma once

#include <mpi.h>

#include <vector>

#include "core/scalar.hpp"
#include "mpi/wait.hpp"

namespace sheaf::mpi {

void check(int status, const char* what);

/// Polls, and sleeps more the longer it has waited, so that an idle rank leaves its core to others.
MPI_Status wait_for(MPI_Request& request);

/// Messages of any size among the ranks of a group, in host memory. Empty ones are not sent.
///
/// A group is a tag on the job's communicator, so making one costs nothing and cannot block.
class Messages {
 public:
  /// `ranks` are those of `job`; peers are positions in that list.
  Messages(MPI_Comm job, std::vector<int> ranks, HostMark& mark);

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

  MPI_Comm job_;
  std::vector<int> ranks_;
  HostMark& mark_;
  int tag_ = 0;
  std::vector<Posted> posted_;
};

}  // namespace sheaf::mpi
