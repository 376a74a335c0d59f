// Hidden cases; most go wrong on purpose. tests/faults starts each on three ranks, and checks how the job
// ends.
#include <sched.h>

#include <catch2/catch_test_macros.hpp>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "backend/job.hpp"
#include "support/ranks.hpp"
#include "support/rig.hpp"
#ifdef SHEAF_WITH_MPI
#include "mpi/world.hpp"
#endif

namespace sheaf::test {
namespace {

using namespace std::chrono_literals;

/// A group of all three ranks, with one number each.
class Trio {
 public:
  Trio() : group_(world().group(device(), {0, 1, 2})), value_(rig_.array(std::vector{1.F})) {}

  Communicator& group() { return *group_; }
  Transfer value_with(int peer) const { return {peer, value_, sizeof(float)}; }

  float sum() {
    group_->all_reduce(value_, 1, Element::f32);
    return device().download(value_, 1)[0];
  }

 private:
  Rig rig_;
  std::unique_ptr<Communicator> group_;
  float* value_;
};

void shorten_timeout() { dynamic_cast<Job&>(world()).set_timeout(1); }

void compute_for(std::chrono::seconds time) {
  const auto end = std::chrono::steady_clock::now() + time;
  // Without yielding: on a busy machine, a thread that yields gets too little time to count as working.
  while (std::chrono::steady_clock::now() < end) {
  }
}

/// Rank 1 does `fault` between two sums.
void sum_around(void (*fault)()) {
  Trio trio;
  trio.sum();
  shorten_timeout();
  if (world().rank() == 1) fault();
  trio.sum();
}

}  // namespace

TEST_CASE("threads", "[.]") {
  const char* const chosen = std::getenv("OMP_NUM_THREADS");
  cpu_set_t cores;
  REQUIRE(sched_getaffinity(0, sizeof cores, &cores) == 0);
  CHECK(device().concurrency() ==
        (chosen != nullptr ? std::atoi(chosen) : std::max(1, CPU_COUNT(&cores) / 3)));
}

TEST_CASE("assertion", "[.]") {
  sum_around([] { REQUIRE(world().rank() == 41); });
}

TEST_CASE("killed", "[.]") {
  sum_around([] { std::raise(SIGKILL); });
}

TEST_CASE("stopped", "[.]") {
  sum_around([] { std::raise(SIGSTOP); });
}

TEST_CASE("endless loop", "[.]") {
  sum_around([] { compute_for(60s); });
}

TEST_CASE("blocked start", "[.]") {
  world().gather_text({});
  shorten_timeout();
  if (world().rank() == 1) std::this_thread::sleep_for(60s);
  world().gather_text({});
}

TEST_CASE("long start", "[.]") {
  Trio trio;
  shorten_timeout();
  if (world().rank() == 1) compute_for(3s);
  world().gather_text({});
  dynamic_cast<Job&>(world()).set_timeout(60);
  CHECK(trio.sum() == 3);
}

#ifdef SHEAF_WITH_MPI
TEST_CASE("network fault", "[.]") {
  Trio trio;
  if (world().rank() == 1) {
    dynamic_cast<mpi::MpiWorld&>(world()).watch_device(nullptr, [] { return "the link is down"; });
    std::this_thread::sleep_for(60s);
  }
  trio.sum();
}
#endif

TEST_CASE("deadlock", "[.]") {
  Trio trio;
  trio.sum();
  shorten_timeout();
  const Transfer from_next[] = {trio.value_with((world().rank() + 1) % 3)};
  trio.group().exchange({}, from_next);
  device().fence();
}

}  // namespace sheaf::test
