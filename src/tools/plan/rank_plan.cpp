#include "tools/plan/rank_plan.hpp"

#include <algorithm>

namespace sheaf {
namespace {

StagePlans first_ranks(const PlannedJob& job) {
  StagePlans stages;
  for (Index stage = 0; stage < job.deck.parallel.pipeline; ++stage)
    stages.push_back(std::make_unique<RankPlan>(job, stage * (job.ranks / job.deck.parallel.pipeline)));
  return stages;
}

}  // namespace

bool PlannedJob::has_room_for(const RankState& rank) const {
  return memory_bytes == 0 || rank.memory.total() <= room_in(memory_bytes, deck, rank.mesh());
}

RankPlan::RankPlan(const PlannedJob& job, Index rank)
    : job_(job),
      world_(std::make_unique<AbsentWorld>(rank, job.ranks, is_gpu(job.backend.device()) ? "nccl" : "mpi",
                                           job.links)),
      mesh_(*world_, job.backend.device(), job.deck.parallel, job.deck.model.layout_needs()) {}

const RankState& RankPlan::make(const Sizer& sizer, Sizes sizes) {
  state_ = std::make_unique<RankState>(job_.deck, sizer.shape(mesh_, sizes), job_.backend, mesh_);
  return *state_;
}

std::unique_ptr<RankState> RankPlan::take_state() {
  world_->prepare_for(*state_);
  return std::move(state_);
}

StagePlans fit_stages(const PlannedJob& job) {
  StagePlans stages = first_ranks(job);
  const Sizer sizer(job.deck, DeckUse::train, job.backend, job.largest_image);
  const auto fit = [&](Sizes tried) {
    return std::ranges::all_of(
        stages, [&](const auto& stage) { return job.has_room_for(stage->make(sizer, tried)); });
  };
  if (!sizer.choose(stages.front()->mesh(), fit)) return {};
  return stages;
}

bool fits_at_all(const PlannedJob& job) {
  const Sizer sizer(job.deck, DeckUse::train, job.backend, job.largest_image);
  const Index stages = job.deck.parallel.pipeline;
  for (Index stage = 0; stage < stages; ++stage) {
    RankPlan plan(job, stage * (job.ranks / stages));
    const auto fits = [&](Sizes sizes) { return job.has_room_for(plan.make(sizer, sizes)); };
    if (!fits(sizer.smallest(plan.mesh())) && (stages > 1 || !fits(sizer.fastest(plan.mesh())))) return false;
  }
  return true;
}

StagePlans smallest_stages(const PlannedJob& job) {
  StagePlans stages = first_ranks(job);
  const Sizer sizer(job.deck, DeckUse::train, job.backend, job.largest_image);
  for (const auto& stage : stages) stage->make(sizer, sizer.smallest(stage->mesh()));
  return stages;
}

std::string misfit_of(const PlannedJob& job, const StagePlans& stages) {
  const RankState& fullest = (*std::ranges::max_element(stages, {}, [](const auto& stage) {
                               return stage->state().memory.total();
                             }))->state();
  if (job.has_room_for(fullest)) return {};
  const Index room = room_in(job.memory_bytes, job.deck, fullest.mesh());
  return fmt::format("rank {} needs {} besides the runtime, and has room for {}. {}",
                     fullest.mesh().rank(Group::world), format_bytes(fullest.memory.total()),
                     format_bytes(std::max<Index>(0, room)),
                     ways_to_fit(fullest.shape, fullest.memory, room));
}

}  // namespace sheaf
