#include "train/waste.hpp"

#include "core/error.hpp"
#include "parallel/pipeline.hpp"

namespace sheaf {

double idle_share(const Deck& deck, const RankState& rank) {
  const double passes = step_length(rank.mesh().keys(), rank.shape.microbatches);
  const Index places = rank.shape.microbatch.packs * rank.mesh().size(Group::data);
  return 1 - static_cast<double>(deck.train.packs_per_step) / (passes * static_cast<double>(places));
}

void warn_of_waste(const Deck& deck, const RankState& rank, const RunSchedule& schedule, const Log& log) {
  if (const Index steps = schedule.steps() + schedule.steps_left(); schedule.warmup_steps() > steps) {
    log(fmt::format(
        "warning: the warm-up of {} steps outlasts the run of {}{}, so the rate only reaches {:.3g}% of "
        "optimizer.lr. Lower optimizer.warmup_steps, or give optimizer.warmup_ratio in its place",
        schedule.warmup_steps(), deck.train.steps == steps ? "" : "about ", steps,
        100 * static_cast<double>(steps) / static_cast<double>(schedule.warmup_steps())));
  }
  const Index replicas = rank.mesh().size(Group::data);
  const Index stages = rank.mesh().size(Group::pipeline);
  const Index packs = deck.train.packs_per_step;
  if (2 * packs <= replicas) {
    log(
        fmt::format("warning: {} of {} data-parallel ranks are idle, since each takes whole packs and "
                    "train.packs_per_step is {}. It counts over all ranks: raise it to a multiple of {}",
                    replicas - packs, replicas, packs, replicas));
  } else if (const double idle = idle_share(deck, rank); idle >= 0.5 && stages > 1) {
    log(fmt::format(
        "warning: the ranks are idle for {:.0f}% of a step, since it has too few passes to fill {} pipeline "
        "stages. Raise train.packs_per_step, or lower train.packs_per_pass",
        100 * idle, stages));
  }
}

}  // namespace sheaf
