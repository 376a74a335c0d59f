#include "tools/plan/layouts.hpp"

#include <algorithm>
#include <bit>

#include "engine/survey.hpp"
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

/// Each with all experts on every rank, and the deck's other keys. Those with few ranks in a replica come
/// first.
std::vector<ParallelKeys> replica_shapes(const PlannedJob& job) {
  constexpr Index widest = 16;
  const LayoutNeeds needs = job.deck.model.layout_needs();
  std::vector<ParallelKeys> shapes;
  for (const Index tensor : divisors(job.ranks, widest)) {
    for (const Index context : divisors(job.ranks, widest)) {
      for (const Index pipeline : divisors(job.ranks, widest)) {
        ParallelKeys keys = job.deck.parallel;
        if (pipeline != keys.pipeline) {
          keys.stage_layers.clear();
          keys.virtual_stages = 1;
        }
        std::tie(keys.context, keys.pipeline, keys.tensor, keys.expert) =
            std::tuple(context, pipeline, tensor, 1);
        if (is_valid_layout(needs, keys, job.ranks)) shapes.push_back(keys);
      }
    }
  }
  std::ranges::stable_sort(shapes, {},
                           [](const ParallelKeys& it) { return it.context * it.pipeline * it.tensor; });
  return shapes;
}

/// That shape with each number of expert ranks that it can have, rising.
std::vector<ParallelKeys> with_experts(const PlannedJob& job, ParallelKeys keys) {
  const LayoutNeeds needs = job.deck.model.layout_needs();
  std::vector<ParallelKeys> all;
  for (const Index size : divisors(std::max<Index>(1, needs.experts), job.ranks)) {
    keys.expert = size;
    if (is_valid_layout(needs, keys, job.ranks)) all.push_back(keys);
  }
  return all;
}

/// It leaves the sizes to the run.
Deck deck_with(Deck deck, const ParallelKeys& keys) {
  deck.parallel = keys;
  deck.train.recompute = Recompute::automatic;
  deck.train.packs_per_pass.reset();
  return deck;
}

std::string overrides_for(const Deck& deck, const ParallelKeys& keys) {
  std::string text =
      fmt::format("parallel.context={} parallel.pipeline={} parallel.tensor={} parallel.expert={}",
                  keys.context, keys.pipeline, keys.tensor, keys.expert);
  if (keys.virtual_stages != deck.parallel.virtual_stages) text += " parallel.virtual_stages=1";
  if (keys.stage_layers != deck.parallel.stage_layers) text += " parallel.stage_layers=null";
  if (deck.train.recompute != Recompute::automatic) text += " train.recompute=auto";
  if (deck.train.packs_per_pass) text += " train.packs_per_pass=null";
  return text;
}

bool can_fit(const PlannedJob& job, const ParallelKeys& keys) {
  const Deck deck = deck_with(job.deck, keys);
  return fits_at_all(job.with(deck));
}

class Estimator {
 public:
  Estimator(const PlannedJob& job, double flop_rate) : job_(job), flop_rate_(flop_rate) {}

  std::optional<FittingLayout> try_layout(const ParallelKeys& keys) {
    const Deck deck = deck_with(job_.deck, keys);
    const StagePlans stages = fit_stages(job_.with(deck));
    if (stages.empty()) return std::nullopt;
    const RankState& first = stages.front()->state();
    FittingLayout layout{keys, overrides_for(job_.deck, keys), first.mesh().size(Group::data)};
    layout.packs_per_pass = first.shape.microbatch.packs;
    layout.idle = idle_share(deck, first);
    Index recomputed = 0;
    double on_links = 0;
    for (const auto& stage : stages) {
      const RankState& rank = stage->state();
      const Traffic traffic = traffic_of(deck, rank, deck.train.packs_per_step, job_.links);
      layout.memory_bytes =
          std::max(layout.memory_bytes, rank.memory.total() + nccl_bytes(deck, rank.mesh()));
      layout.sent_bytes = std::max(layout.sent_bytes, traffic.total());
      on_links = std::max(on_links, traffic.seconds);
      recomputed = std::max(recomputed, std::ssize(rank.shape.recomputed));
    }
    layout.recompute = recomputed > 0;

    if (!survey_) survey_.emplace(job_.deck, first.shape.type, job_.backend.device());
    const auto rows = static_cast<double>(deck.train.packs_per_step * deck.packing.token_budget);
    const Sizes sizes{layout.packs_per_pass, 1, recomputed, first.shape.shards_weights};
    const double computing = survey_->time(first.shape.tuning, first.mesh(), sizes) * rows /
                             (flop_rate_ * static_cast<double>(job_.ranks) * (1 - layout.idle));
    layout.seconds = computing + on_links;
    return layout;
  }

 private:
  const PlannedJob& job_;
  double flop_rate_;
  std::optional<Survey> survey_;
};

}  // namespace

std::vector<FittingLayout> fitting_layouts(const PlannedJob& job, double flop_rate, Index most) {
  Estimator estimator(job, flop_rate);
  std::vector<FittingLayout> layouts;
  for (const ParallelKeys& shape : replica_shapes(job)) {
    const std::vector<ParallelKeys> all = with_experts(job, shape);
    // Expert parallelism adds buffers. From two ranks on memory only falls, so bisect.
    const auto is_short = [&](const ParallelKeys& keys) { return !can_fit(job, keys); };
    const auto fewest =
        is_short(all.front()) ? std::partition_point(all.begin() + 1, all.end(), is_short) : all.begin();
    const auto is_in_node = [&](const ParallelKeys& it) {
      return it.expert * it.tensor <= job.links.node_size;
    };
    for (auto keys = fewest; keys != all.end(); ++keys) {
      const bool fills_node = is_in_node(*keys) && (keys + 1 == all.end() || !is_in_node(keys[1]));
      if (keys != fewest && !fills_node) continue;
      if (std::optional<FittingLayout> layout = estimator.try_layout(*keys))
        layouts.push_back(std::move(*layout));
    }
  }
  std::ranges::stable_sort(layouts, {}, &FittingLayout::seconds);
  layouts.resize(std::min(most, std::ssize(layouts)));
  return layouts;
}

std::optional<Index> fewest_fitting_ranks(PlannedJob job) {
  constexpr Index most = 4096;
  const auto fit = [&](Index ranks) {
    job.ranks = ranks;
    return std::ranges::any_of(replica_shapes(job), [&](const ParallelKeys& shape) {
      const ParallelKeys widest = with_experts(job, shape).back();
      return can_fit(job, widest) || (widest.expert > 1 && can_fit(job, shape));
    });
  };
  if (fit(1)) return 1;
  if (!fit(most)) return std::nullopt;
  const Index node = job.links.node_size;
  Index ranks = 2;
  while (ranks < most && !fit(ranks)) {
    const auto nodes = static_cast<Index>(std::bit_floor(static_cast<std::uint64_t>(ranks / node)));
    ranks += ranks < node ? 1 : node * std::max<Index>(1, nodes / 8);
  }
  return std::min(ranks, most);
}

}  // namespace sheaf
