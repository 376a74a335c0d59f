#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "backend/registry.hpp"
#include "check/collectives.hpp"
#include "support/ranks.hpp"
#include "support/rig.hpp"
#include "train/saver.hpp"

namespace sheaf::test {
namespace {

using Catch::Matchers::ContainsSubstring;

/// On rank 2, one large all-gather's last value is off.
class Garbling final : public Communicator {
 public:
  Garbling(std::unique_ptr<Communicator> group, bool is_faulty)
      : group_(std::move(group)), is_faulty_(is_faulty) {}

  int rank() const override { return group_->rank(); }
  int size() const override { return group_->size(); }
  void all_reduce(void* data, Index count, Element element) override {
    group_->all_reduce(data, count, element);
  }
  void all_gather(const void* own, void* all, Index bytes) override {
    group_->all_gather(own, all, bytes);
    if (is_faulty_ && bytes > 4096) device().fill(static_cast<char*>(all) + size() * bytes - 4, 0, 2);
  }
  void reduce_scatter(void* all, void* own, Index count, Element element) override {
    group_->reduce_scatter(all, own, count, element);
  }
  void exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) override {
    group_->exchange(sends, receives);
  }

 private:
  std::unique_ptr<Communicator> group_;
  bool is_faulty_;
};

/// Its fault is between the nodes, of which each has two ranks.
class FaultyWorld final : public World {
 public:
  explicit FaultyWorld(World& world) : world_(world) {}

  int rank() const override { return world_.rank(); }
  int size() const override { return world_.size(); }
  std::string name() const override { return world_.name(); }
  bool can_capture() const override { return world_.can_capture(); }
  int ranks_on_device() const override { return world_.ranks_on_device(); }
  std::unique_ptr<Communicator> group(const Device& on, const std::vector<int>& ranks) override {
    return std::make_unique<Garbling>(world_.group(on, ranks), rank() == 2 && ranks == std::vector{0, 2});
  }
  std::vector<std::string> gather_text(const std::string& own) override { return world_.gather_text(own); }

 private:
  World& world_;
};

TEST_CASE("the check of the links finds one wrong value between two nodes, and nothing else") {
  const std::unique_ptr<World> four = sub_world(4);
  if (!four) return;
  FaultyWorld faulty(*four);
  std::vector<check::Finding> missed;
  int findings = 0;
  check::run_collectives(faulty, *make_backend("auto", device()), four->rank() < 2 ? "a" : "b",
                         [&](const check::Finding& finding) {
                           ++findings;
                           if (finding.missed()) missed.push_back(finding);
                         });
  CHECK(findings == 3 * 4);
  REQUIRE(missed.size() == 1);
  CHECK_THAT(check::table_row(missed.front()), ContainsSubstring("all-gather") &&
                                                   ContainsSubstring("one of each node") &&
                                                   ContainsSubstring("rank 2's result is wrong"));
}

TEST_CASE("the host memory of a node's ranks counts together") {
  const std::unique_ptr<World> three = sub_world(3);
  if (!three) return;
  CHECK_NOTHROW(check_host_memory(*three, host_memory() / 3));
  CHECK_THROWS_WITH(check_host_memory(*three, host_memory() / 2), ContainsSubstring("--mem"));
}

}  // namespace
}  // namespace sheaf::test
