#include "single/world.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "core/error.hpp"

namespace sheaf {
namespace {

class SingleGroup final : public Communicator {
 public:
  explicit SingleGroup(const Device& device) : device_(device) {}

  int rank() const override { return 0; }
  int size() const override { return 1; }

  void all_reduce(void* /*data*/, Index /*count*/, Element /*element*/) override {}

  void all_gather(const void* own, void* all, Index bytes) override { device_.copy_staged(all, own, bytes); }

  void reduce_scatter(void* all, void* own, Index count, Element element) override {
    device_.copy_staged(own, all, count * size_of(element));
  }

  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) override {
    deliver_own(0, 1, sends, receives, std::bind_front(&Device::copy_staged, &device_));
  }

 private:
  const Device& device_;
};

class SingleWorld final : public Job {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  std::string name() const override { return "single"; }
  bool can_capture() const override { return true; }
  int ranks_on_device() const override { return 1; }

  std::unique_ptr<Communicator> group(const Device& device, const std::vector<int>& ranks) override {
    place_in_group(*this, ranks);
    return make_single_group(device);
  }

  std::vector<std::string> gather_text(const std::string& own) override { return {own}; }

  void set_timeout(double /*seconds*/) override {}
  void claim_failure() override {}
  void abort(int /*status*/) override {}
  void leave(const std::exception& /*error*/) override {}
};

}  // namespace

std::unique_ptr<Job> make_single_world() { return std::make_unique<SingleWorld>(); }

std::unique_ptr<Communicator> make_single_group(const Device& device) {
  return std::make_unique<SingleGroup>(device);
}

int place_in_group(const World& world, const std::vector<int>& ranks) {
  const std::set<int> distinct(ranks.begin(), ranks.end());
  if (!distinct.contains(world.rank()) || distinct.size() != ranks.size() || *distinct.begin() < 0 ||
      *distinct.rbegin() >= world.size()) {
    fail("rank {} of {} cannot join the group [{}]", world.rank(), world.size(), fmt::join(ranks, ", "));
  }
  return static_cast<int>(std::ranges::find(ranks, world.rank()) - ranks.begin());
}

void deliver_own(int rank, int size, std::span<const Transfer> sends, std::span<const Transfer> receives,
                 const std::function<void(void* to, const void* from, Index bytes)>& copy) {
  for (const auto transfers : {sends, receives}) {
    for (const Transfer& transfer : transfers) {
      if (transfer.peer < 0 || transfer.peer >= size)
        fail("a group of {} has no rank {}", size, transfer.peer);
    }
  }
  const auto next_own = [rank](std::span<const Transfer>& rest) {
    while (!rest.empty()) {
      const Transfer transfer = rest.front();
      rest = rest.subspan(1);
      if (transfer.peer == rank && transfer.bytes > 0) return transfer;
    }
    return Transfer{};
  };
  while (!sends.empty() || !receives.empty()) {
    const Transfer send = next_own(sends);
    const Transfer receive = next_own(receives);
    if (send.bytes != receive.bytes)
      fail("a rank sends itself {} bytes and expects {}", send.bytes, receive.bytes);
    copy(receive.data, send.data, send.bytes);
  }
}

}  // namespace sheaf
