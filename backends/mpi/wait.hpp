#pragma once

#include <atomic>
#include <cstdint>

namespace sheaf::mpi {

/// What a rank waits in. The calls of a `Communicator` come last.
enum class Wait : std::uint8_t {
  nothing,
  start,
  group,
  end,
  all_reduce,
  all_gather,
  reduce_scatter,
  exchange
};

/// Shows the watchdog what a thread or a GPU's queue waits in. A GPU fills both bytes with the `Wait`.
struct WaitMark {
  std::atomic<Wait> what{};
  std::atomic<Wait> news{};  ///< set at each sign of progress, and cleared by the watchdog

  void show(Wait wait) {
    what = wait;
    news = wait;
  }
};
static_assert(sizeof(WaitMark) == 2);

/// The mark of the thread that communicates.
struct HostMark : WaitMark {
  std::atomic<bool> starting = true;  ///< until the first call of a `Communicator`
};

class Waiting {
 public:
  Waiting(HostMark& mark, Wait wait) : mark_(mark) {
    if (wait >= Wait::all_reduce) mark.starting = false;
    mark.show(wait);
  }
  ~Waiting() { mark_.show(Wait::nothing); }
  Waiting(const Waiting&) = delete;
  Waiting& operator=(const Waiting&) = delete;

 private:
  HostMark& mark_;
};

}  // namespace sheaf::mpi
