#include "mpi/messages.hpp"

#include <algorithm>
#include <chrono>
#include <thread>

#include "core/error.hpp"

namespace sheaf::mpi {
namespace {

using namespace std::chrono_literals;

/// Keeps counts within an `int`, and lets a long message show progress.
constexpr Index piece_bytes = Index{1} << 20;
/// The largest prime among the tags that every MPI offers.
constexpr Index tags = 32749;

}  // namespace

void check(int status, const char* what) {
  if (status == MPI_SUCCESS) return;
  char text[MPI_MAX_ERROR_STRING];
  int length = 0;
  MPI_Error_string(status, text, &length);
  fail("{}: {}", what, std::string_view(text, length));
}

MPI_Status wait_for(MPI_Request& request) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  while (true) {
    int done = 0;
    MPI_Status status;
    check(MPI_Test(&request, &done, &status), "waiting for a message");
    if (done != 0) return status;
    const Clock::duration waited = Clock::now() - start;
    if (waited > 5ms) std::this_thread::sleep_for(std::min<Clock::duration>(waited / 128, 5ms));
  }
}

Messages::Messages(MPI_Comm job, std::vector<int> ranks, HostMark& mark)
    : job_(job), ranks_(std::move(ranks)), mark_(mark) {
  for (const int rank : ranks_) tag_ = static_cast<int>((tag_ * Index{1021} + rank + 1) % tags);
}

void Messages::send(int peer, const void* data, Index bytes) {
  for (Index first = 0; first < bytes; first += piece_bytes) {
    const int count = static_cast<int>(std::min(piece_bytes, bytes - first));
    posted_.push_back({MPI_REQUEST_NULL, -1, count});
    check(MPI_Isend(static_cast<const char*>(data) + first, count, MPI_BYTE, ranks_[peer], tag_, job_,
                    &posted_.back().request),
          "sending a message");
  }
}

void Messages::receive(int peer, void* data, Index bytes) {
  for (Index first = 0; first < bytes; first += piece_bytes) {
    const int count = static_cast<int>(std::min(piece_bytes, bytes - first));
    posted_.push_back({MPI_REQUEST_NULL, ranks_[peer], count});
    check(MPI_Irecv(static_cast<char*>(data) + first, count, MPI_BYTE, ranks_[peer], tag_, job_,
                    &posted_.back().request),
          "receiving a message");
  }
}

void Messages::complete() {
  for (Posted& posted : posted_) {
    const MPI_Status status = wait_for(posted.request);
    mark_.show(mark_.what);
    if (posted.source < 0) continue;
    int bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    if (bytes != posted.bytes)
      fail("rank {} sent {} bytes where {} were expected", posted.source, bytes, posted.bytes);
  }
  posted_.clear();
}

}  // namespace sheaf::mpi
