// Times each collective over all ranks, as in: mpirun -n 2 build/host/bin/collectives
#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <numeric>

#include "backend/registry.hpp"

namespace sheaf {
namespace {

constexpr int calls = 100;

double least_milliseconds(const Device& device, const std::function<void()>& call) {
  std::vector<double> times(calls);
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    call();
    device.fence();
    time = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  }
  return std::ranges::min(times);
}

void time_collectives(World& world) {
  const Device device;
  std::vector<int> ranks(world.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  const std::unique_ptr<Communicator> group = world.group(device, ranks);
  if (world.rank() == 0) {
    fmt::print("{} on {} ranks of {} threads; fp32; least ms of {} calls\n", world.name(), world.size(),
               device.concurrency(), calls);
    fmt::print("{:>10} {:>12} {:>16} {:>12}\n", "KiB", "all_reduce", "reduce_scatter", "all_gather");
  }
  for (const Index kib : {1, 1024, 16384}) {
    const Index count = kib * 256 / world.size();
    const Device::Block block = device.allocate("Collectives::buffer", kib * 1024);
    device.fill(block.get(), 0, kib * 1024);
    auto* const all = static_cast<float*>(block.get());
    float* const own = all + count * world.rank();
    const double reduce =
        least_milliseconds(device, [&] { group->all_reduce(all, kib * 256, Element::f32); });
    const double scatter =
        least_milliseconds(device, [&] { group->reduce_scatter(all, own, count, Element::f32); });
    const double gather = least_milliseconds(device, [&] { group->all_gather(own, all, 4 * count); });
    if (world.rank() == 0) fmt::print("{:>10} {:>12.3f} {:>16.3f} {:>12.3f}\n", kib, reduce, scatter, gather);
  }
}

}  // namespace
}  // namespace sheaf

int main() {
  const auto give_up = [](const std::string& message) {
    fmt::print(stderr, "{}\n", message);
    std::_Exit(1);
  };
  sheaf::time_collectives(*sheaf::make_world(60, give_up));
}
