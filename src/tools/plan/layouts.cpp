#include "tools/plan/layouts.hpp"

#include <algorithm>
#include <optional>

#include "tools/plan/traffic.hpp"
#include "train/waste.hpp"

namespace sheaf {
namespace {

std::vector<Index> divisors(Index number, Index most) {
  std::vector<Index> found;
  for (Index divisor = 1; divisor <= std::min(number, most); ++divisor) {
    if (number % divisor == 0) found.push_back(divisor);
  }
  return found;
}

Index replica_size(const ParallelKeys& keys) { return keys.context * keys.pipeline * keys.tensor; }

/// Each with all experts on every rank.
std::vector<ParallelKeys> replica_shapes(const PlannedJob& job) {
  constexpr Index widest = 16;
  const LayoutNeeds needs = job.deck.model.layout_needs();
  ParallelKeys keys{.expert_capacity = job.deck.parallel.expert_capacity,
                    .expert_waves = job.deck.parallel.expert_waves,
                    .overlap = job.deck.parallel.overlap};
  std::vector<ParallelKeys> shapes;
  for (const Index tensor : divisors(job.ranks, widest)) {
    for (const Index context : divisors(job.ranks, widest)) {
      for (const Index pipeline : divisors(job.ranks, widest)) {
        std::tie(keys.context, keys.pipeline, keys.tensor) = std::tie(context, pipeline, tensor);
        if (is_valid_layout(needs, keys, job.ranks)) shapes.push_back(keys);
      }
    }
  }
  std::ranges::stable_sort(shapes, {}, replica_size);
  return shapes;
}

std::optional<FittingLayout> try_layout(const PlannedJob& job, const ParallelKeys& keys, bool recompute) {
  Deck deck = job.deck;
  deck.parallel = keys;
  deck.train.recompute = recompute ? Recompute::always : Recompute::never;
  deck.train.packs_per_pass.reset();
  const StagePlans stages = fit_stages({deck, job.backend, job.ranks, job.largest_image, job.memory_bytes});
  if (stages.empty()) return std::nullopt;

  const RankState& first = stages.front()->state();
  FittingLayout layout{keys, first.mesh().size(Group::data), recompute, first.shape.microbatch.packs};
  layout.idle = idle_share(deck, first);
  for (const auto& stage : stages) {
    layout.memory_bytes =
        std::max(layout.memory_bytes, stage->state().memory.total() + nccl_bytes(stage->mesh()));
    layout.sent_bytes =
        std::max(layout.sent_bytes, traffic_of(deck, stage->state(), deck.train.packs_per_step).total());
  }
  return layout;
}

std::optional<FittingLayout> with_fewest_expert_ranks(const PlannedJob& job, ParallelKeys keys,
                                                      bool recompute) {
  if (std::optional<FittingLayout> layout = try_layout(job, keys, recompute)) return layout;
  // Expert parallelism adds buffers. From two ranks on memory only falls, so bisect.
  const LayoutNeeds needs = job.deck.model.layout_needs();
  std::vector<Index> sizes = divisors(needs.experts, job.ranks);
  std::erase_if(sizes, [&](Index size) {
    keys.expert = size;
    return size == 1 || !is_valid_layout(needs, keys, job.ranks);
  });
  std::optional<FittingLayout> best;
  for (std::size_t low = 0, high = sizes.size(); low < high;) {
    const std::size_t middle = best ? (low + high) / 2 : high - 1;
    keys.expert = sizes[middle];
    if (std::optional<FittingLayout> layout = try_layout(job, keys, recompute)) {
      best = std::move(layout);
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return best;
}

}  // namespace

std::vector<FittingLayout> fitting_layouts(const PlannedJob& job, Index most) {
  std::vector<FittingLayout> layouts;
  for (const ParallelKeys& keys : replica_shapes(job)) {
    if (std::ssize(layouts) >= most) break;
    std::optional<FittingLayout> layout = with_fewest_expert_ranks(job, keys, false);
    if (!layout) layout = with_fewest_expert_ranks(job, keys, true);
    if (layout) layouts.push_back(*layout);
  }
  return layouts;
}

}  // namespace sheaf
