#include "portable/host_memory.hpp"

#include <catch2/catch_test_macros.hpp>

#include "support/paths.hpp"

namespace sheaf::test {
namespace {

TEST_CASE("the host's memory is the lowest limit of the process's control groups") {
  const TempDir root;
  const Index physical = host_memory_bytes(root.path());
  REQUIRE(physical > 1 << 20);

  SECTION("version 2, where a batch job limits its steps") {
    root.write("proc/self/cgroup", "0::/job/step\n");
    root.write("sys/fs/cgroup/job/step/memory.max", "max\n");
    CHECK(host_memory_bytes(root.path()) == physical);
    root.write("sys/fs/cgroup/job/memory.max", "4096\n");
    CHECK(host_memory_bytes(root.path()) == 4096);
  }
  SECTION("version 1, where a container sees its own group at the top") {
    root.write("proc/self/cgroup", "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/\n");
    root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
    CHECK(host_memory_bytes(root.path()) == physical);
    root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "8192\n");
    CHECK(host_memory_bytes(root.path()) == 8192);
  }
}

}  // namespace
}  // namespace sheaf::test
