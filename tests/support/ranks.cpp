#include "support/ranks.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <catch2/catch_session.hpp>
#include <catch2/catch_test_case_info.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/reporters/catch_reporter_event_listener.hpp>
#include <catch2/reporters/catch_reporter_registrars.hpp>
#include <chrono>
#include <iostream>
#include <numeric>
#include <sstream>

#include "backend/registry.hpp"
#include "support/rig.hpp"

namespace sheaf::test {
namespace {

constexpr double timeout_seconds = 240;

Job* job = nullptr;
/// Catch2's output, held back so that only one rank's is shown.
std::stringbuf report;

void end_all_ranks(const std::string& text) {
  job->claim_failure();
  fmt::print(stderr, "FAILED on rank {}:\n{}\n", job->rank(), text);
  job->abort(1);
}

class FirstRanks final : public World {
 public:
  explicit FirstRanks(int size) : size_(size) {}

  int rank() const override { return job->rank(); }
  int size() const override { return size_; }
  std::string name() const override { return job->name(); }
  bool can_capture() const override { return job->can_capture(); }
  int ranks_on_device() const override { return std::min(size_, job->ranks_on_device()); }

  std::unique_ptr<Communicator> group(const Device& device, const std::vector<int>& ranks) override {
    return job->group(device, ranks);
  }

  std::vector<std::string> gather_text(const std::string& own) override {
    const std::vector<Index> lengths = gather(std::vector{std::ssize(own)});
    std::vector<char> padded(own.begin(), own.end());
    padded.resize(std::ranges::max(lengths));
    const std::vector<char> all = gather(padded);
    std::vector<std::string> texts(size_);
    for (int r = 0; r < size_; ++r) texts[r].assign(all.data() + r * padded.size(), lengths[r]);
    return texts;
  }

 private:
  template <class T>
  std::vector<T> gather(const std::vector<T>& own) {
    std::vector<int> ranks(size_);
    std::iota(ranks.begin(), ranks.end(), 0);
    Rig rig;
    T* const all = rig.array(std::vector<T>(own.size() * size_));
    group(device(), ranks)->all_gather(rig.array(own), all, own.size() * sizeof(T));
    return device().download(all, own.size() * size_);
  }

  int size_;
};

class InStep final : public Catch::EventListenerBase {
 public:
  using EventListenerBase::EventListenerBase;

  void testCaseStarting(const Catch::TestCaseInfo& info) override {
    start_ = std::chrono::steady_clock::now();
    if (job->rank() == 0) fmt::print(stderr, "{} ... ", info.name);
  }

  void testCasePartialEnded(const Catch::TestCaseStats& stats, std::uint64_t /*part*/) override {
    end_if_failed(stats);
  }

  void testCaseEnded(const Catch::TestCaseStats& stats) override {
    end_if_failed(stats);  // a crash comes straight here
    job->gather_text({});
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start_;
    if (job->rank() == 0) fmt::print(stderr, "{:.1f} s\n", time.count());
  }

 private:
  static void end_if_failed(const Catch::TestCaseStats& stats) {
    const bool failed = stats.totals.assertions.failed + stats.totals.testCases.failed > 0;
    if (failed && job->size() > 1) end_all_ranks(report.str());
  }

  std::chrono::steady_clock::time_point start_;
};

}  // namespace

World& world() { return *job; }

std::unique_ptr<World> sub_world(int size) {
  if (size > job->size()) SKIP("this needs " << size << " ranks");
  device();  // all ranks skip alike where the hardware is missing
  return job->rank() < size ? std::make_unique<FirstRanks>(size) : nullptr;
}

}  // namespace sheaf::test

using sheaf::test::InStep;
CATCH_REGISTER_LISTENER(InStep)

int main(int argc, char** argv) {
  using namespace sheaf::test;
  const std::unique_ptr<sheaf::Job> owner = sheaf::make_world(timeout_seconds, end_all_ranks);
  job = owner.get();

  std::streambuf* const terminal = std::cout.rdbuf(&report);
  Catch::Session session;
  session.configData().rngSeed = 1;  // Catch2 would pick another on each rank
  session.configData().defaultColourMode = Catch::ColourMode::None;
  const int status = session.run(argc, argv);
  std::cout.rdbuf(terminal);
  if (job->rank() != 0) return 0;
  std::cout << report.str() << std::flush;
  return status;
}
