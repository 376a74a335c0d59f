#include "parallel/stage_balance.hpp"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

namespace sheaf {
namespace {

/// The work of a microbatch, with so many layers in each stage.
struct Balance {
  Index busiest = 0;  ///< rank's
  /// Three times the work that sets the pace. Ranks meet after every tick of an interleaved timetable, so a
  /// tick lasts as long as its longest forward and backward pass on one rank.
  Index pace = 0;
  double squares = 0;  ///< how uneven the ranks and the stages are

  Balance(const LayoutNeeds& model, const ParallelKeys& keys, const std::vector<Index>& counts) {
    const Index stages = keys.stages();
    std::vector<Index> ranks(keys.pipeline);
    std::vector<Index> works;
    auto first = model.work.begin();
    for (Index stage = 0; stage < stages; ++stage) {
      const auto end = stage + 1 < stages ? first + counts[stage] : model.work.end();
      works.push_back(std::accumulate(std::exchange(first, end), end, Index{0}));
      ranks[stage % keys.pipeline] += works.back();
    }
    for (const std::vector<Index>* all : {&works, &ranks}) {
      for (const Index work : *all) squares += static_cast<double>(work) * static_cast<double>(work);
    }
    busiest = std::ranges::max(ranks);
    // As `timetable` has them, the ticks repeat after a microbatch for each rank.
    for (Index tick = 0; tick < stages; ++tick) {
      std::ranges::fill(ranks, 0);
      for (Index entry = 0; entry < keys.pipeline; ++entry) {
        const Index forward = (tick - entry + stages) % stages;
        const Index backward = (entry - tick + 2 * stages - 2) % stages;
        ranks[forward % keys.pipeline] += works[forward];
        ranks[backward % keys.pipeline] += 2 * works[backward];
      }
      pace += std::ranges::max(ranks);
    }
    pace /= keys.pipeline;
  }

  bool operator<(const Balance& other) const {
    return std::tie(pace, squares) < std::tie(other.pace, other.squares);
  }
};

/// From an even split, moves the layer that helps most to another stage, until none helps.
std::vector<Index> balanced_counts(const LayoutNeeds& model, const ParallelKeys& keys) {
  const Index stages = keys.stages();
  std::vector<Index> best;
  for (Index stage = 0; stage < stages; ++stage)
    best.push_back(split_evenly(model.layers, stages, stage).count);
  Balance least(model, keys, best);
  for (std::vector<Index> start; start != best;) {
    start = best;
    for (Index from = 0; from < stages; ++from) {
      for (Index to = 0; to < stages && start[from] > (from + 1 < stages ? 1 : 0); ++to) {
        std::vector<Index> counts = start;
        --counts[from];
        ++counts[to];
        if (const Balance now(model, keys, counts); now < least)
          std::tie(least, best) = std::tie(now, counts);
      }
    }
  }
  return best;
}

}  // namespace

std::vector<IndexRange> layers_of_stages(const LayoutNeeds& model, const ParallelKeys& keys) {
  std::vector<IndexRange> stages;
  for (const Index count : keys.stage_layers.empty() ? balanced_counts(model, keys) : keys.stage_layers)
    stages.push_back({stages.empty() ? 0 : stages.back().end(), count});
  return stages;
}

double tick_stretch(const LayoutNeeds& model, const ParallelKeys& keys) {
  std::vector<Index> counts;
  for (const IndexRange layers : layers_of_stages(model, keys)) counts.push_back(layers.count);
  const Balance balance(model, keys, counts);
  return static_cast<double>(balance.pace) / static_cast<double>(3 * balance.busiest);
}

}  // namespace sheaf
