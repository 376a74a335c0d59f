#include "check/collectives.hpp"

#include <array>
#include <chrono>
#include <limits>
#include <map>
#include <numeric>
#include <sstream>

#include "core/random.hpp"

namespace sheaf::check {
namespace {

enum class Collective : std::uint8_t { all_reduce, reduce_scatter, all_gather, all_to_all };
constexpr std::array collective_names{"all-reduce", "reduce-scatter", "all-gather", "all-to-all"};

/// Libraries take other algorithms for small messages than for large ones.
constexpr Index small_part = 64;
Index large_part(int ranks) {
  return round_up((Index{Device::is_host() ? 1 : 32} << 20) / ranks, small_part);
}

/// One call in fp32, on a buffer with a part for each rank. Element `i` of rank `r`'s is `factor(r) ×
/// base(i)`.
class Call {
 public:
  Call(Communicator& group, const Device& device, Collective kind, Index part)
      : group_(group),
        device_(device),
        kind_(kind),
        part_(part),
        count_(part * group.size()),
        block_(device.allocate("Check::collective", 2 * count_ * size_of(DType::f32))),
        in_(static_cast<float*>(block_.get())),
        out_(kind == Collective::all_reduce ? in_ : in_ + count_) {
    device.fill(in_, 0, 2 * count_ * size_of(DType::f32));
  }

  bool sums() const { return kind_ == Collective::all_reduce || kind_ == Collective::reduce_scatter; }

  void enqueue() const {
    const Index bytes = part_ * size_of(DType::f32);
    if (kind_ == Collective::all_reduce) return group_.all_reduce(in_, count_, Element::f32);
    if (kind_ == Collective::reduce_scatter) return group_.reduce_scatter(in_, out_, part_, Element::f32);
    if (kind_ == Collective::all_gather) return group_.all_gather(in_, out_, bytes);
    std::vector<Transfer> sends;
    std::vector<Transfer> receives;
    for (int peer = 0; peer < group_.size(); ++peer) {
      sends.push_back({peer, in_ + peer * part_, bytes});
      receives.push_back({peer, out_ + peer * part_, bytes});
    }
    group_.exchange(sends, receives);
  }

  std::vector<float> input() const {
    std::vector<float> values(count_);
    for (Index i = 0; i < count_; ++i) values[i] = factor(group_.rank()) * base(i);
    return values;
  }

  std::vector<float> result_of(const std::vector<float>& input, const std::function<void()>& work) const {
    device_.fill(in_ + count_, 0xff, count_ * size_of(DType::f32));
    device_.upload<float>(in_, input);
    work();
    return device_.download(out_, results());
  }

  std::vector<float> expected() const {
    double all_factors = 0;
    for (int rank = 0; rank < group_.size(); ++rank) all_factors += factor(rank);
    const bool takes_own_part = kind_ == Collective::reduce_scatter || kind_ == Collective::all_to_all;
    const Index first = takes_own_part ? group_.rank() * part_ : 0;
    std::vector<float> values(results());
    for (Index i = 0; i < results(); ++i) {
      values[i] = sums() ? static_cast<float>(all_factors * base(first + i))
                         : factor(i / part_) * base(first + i % part_);
    }
    return values;
  }

  /// Once the first call has connected the ranks.
  double seconds() const {
    constexpr int calls = 8;
    enqueue();
    device_.fence();
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < calls; ++call) enqueue();
    device_.fence();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / calls;
  }

  /// As a ring sends them, which nccl-tests calls the bus bandwidth.
  double bytes_per_second() const {
    const Index sent = (kind_ == Collective::all_reduce ? 2 : 1) * (count_ - part_) * size_of(DType::f32);
    return static_cast<double>(sent) / seconds();
  }

 private:
  static float factor(Index rank) { return 1 + 0.37F * static_cast<float>(rank); }
  static float base(Index i) { return 0.5F + Random(0).uniform(i); }
  Index results() const { return kind_ == Collective::reduce_scatter ? part_ : count_; }

  Communicator& group_;
  const Device& device_;
  Collective kind_;
  Index part_;
  Index count_;
  Device::Block block_;
  float* in_;
  float* out_;
};

/// Adds to `verdict`. A rank that finds a fault goes on, since the others wait for it.
void hold(const Call& call, Backend* capturer, Verdict& verdict) {
  const auto blame_if = [&](bool is_faulty, const char* fault) {
    if (is_faulty && verdict.fault.empty()) verdict.fault = fault;
  };
  const auto enqueue = [&] { call.enqueue(); };
  const std::vector<float> input = call.input();
  const std::vector<float> first = call.result_of(input, enqueue);
  const double error = std::min(relative_error(first, call.expected()), std::numeric_limits<double>::max());
  verdict.error = std::max(verdict.error, error);
  blame_if(error > verdict.bound, "is wrong");
  blame_if(!same_bits(call.result_of(input, enqueue), first), "does not repeat");
  if (capturer == nullptr) return;
  const std::unique_ptr<Graph> graph = capturer->capture(enqueue);
  blame_if(!same_bits(call.result_of(input, [&] { graph->replay(); }), first), "differs in a graph");
}

/// Where each rank is in one group of this `kind`.
void try_groups(World& world, Backend& backend, const std::vector<int>& members, const char* kind,
                const std::function<void(const Finding&)>& report) {
  const std::unique_ptr<Communicator> group = world.group(backend.device(), members);
  Backend* const capturer = backend.can_capture() && world.can_capture() ? &backend : nullptr;
  for (std::size_t i = 0; i < collective_names.size(); ++i) {
    const Call small(*group, backend.device(), static_cast<Collective>(i), small_part);
    const Call large(*group, backend.device(), static_cast<Collective>(i), large_part(group->size()));
    Verdict own{.bound = small.sums() ? 1e-5 : 0};
    hold(small, capturer, own);
    hold(large, capturer, own);
    const double own_seconds = small.seconds();
    const std::string text =
        fmt::format("{} {} {} {}", own.error, own_seconds, large.bytes_per_second(), own.fault);

    Verdict worst{.bound = own.bound};
    double longest = 0;
    double slowest = std::numeric_limits<double>::infinity();
    for (int rank = 0; const std::string& theirs : world.gather_text(text)) {
      std::istringstream words(theirs);
      double error = 0;
      double seconds = 0;
      double rate = 0;
      std::string fault;
      std::getline(words >> error >> seconds >> rate >> std::ws, fault);
      worst.error = std::max(worst.error, error);
      longest = std::max(longest, seconds);
      slowest = std::min(slowest, rate);
      if (worst.fault.empty() && !fault.empty())
        worst.fault = fmt::format("rank {}'s result {}", rank, fault);
      ++rank;
    }
    report(
        {collective_names.at(i), fmt::format("{} ranks{}", members.size(), kind), "fp32",
         fmt::format("{}, {:.3g} GB/s, {:.0f} µs a small call", world.name(), 1e-9 * slowest, 1e6 * longest),
         worst});
  }
}

}  // namespace

void run_collectives(World& world, Backend& backend, const std::string& node,
                     const std::function<void(const Finding&)>& report) {
  std::vector<int> all(world.size());
  std::iota(all.begin(), all.end(), 0);
  try_groups(world, backend, all, "", report);

  std::map<std::string, std::vector<int>> nodes;
  for (int rank = 0; const std::string& name : world.gather_text(node)) nodes[name].push_back(rank++);
  const std::vector<int>& own = nodes.at(node);
  const bool are_alike =
      std::ranges::all_of(nodes, [&](const auto& it) { return it.second.size() == own.size(); });
  if (nodes.size() == 1 || own.size() == 1 || !are_alike) return;
  std::vector<int> across;
  for (const auto& [name, ranks] : nodes)
    across.push_back(ranks[std::ranges::find(own, world.rank()) - own.begin()]);
  try_groups(world, backend, own, " of a node", report);
  try_groups(world, backend, across, ", one of each node", report);
}

double all_to_all_rate(Communicator& group, const Device& device) {
  return Call(group, device, Collective::all_to_all, large_part(group.size())).bytes_per_second();
}

}  // namespace sheaf::check
