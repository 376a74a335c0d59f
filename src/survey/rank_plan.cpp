#include "survey/rank_plan.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "train/pass_size.hpp"

namespace sheaf {
namespace {

[[noreturn]] void cannot_send() { fail("ranks that are only planned for cannot exchange messages"); }

class AbsentGroup final : public Communicator {
 public:
  AbsentGroup(const std::vector<int>& members, int own)
      : rank_(static_cast<int>(std::ranges::find(members, own) - members.begin())),
        size_(static_cast<int>(members.size())) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void all_reduce(void*, Index, Element) override { cannot_send(); }
  void all_gather(const void*, void*, Index) override { cannot_send(); }
  void reduce_scatter(void*, void*, Index, Element) override { cannot_send(); }
  void exchange(std::span<const Transfer>, std::span<const Transfer>) override { cannot_send(); }
  void start_reduce_scatter(float*, Index) override { cannot_send(); }
  void finish() override { cannot_send(); }

 private:
  int rank_;
  int size_;
};

class AbsentWorld final : public World {
 public:
  AbsentWorld(const PlannedJob& job, Index rank)
      : rank_(static_cast<int>(rank)),
        size_(static_cast<int>(job.ranks)),
        nccl_(job.backend.name() == "cuda") {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  std::string name() const override { return nccl_ ? "nccl" : "mpi"; }
  bool can_capture() const override { return nccl_; }
  int ranks_on_device() const override { return 1; }

  std::unique_ptr<Communicator> group(const Device&, const std::vector<int>& ranks) override {
    return std::make_unique<AbsentGroup>(ranks, rank_);
  }

  std::vector<std::string> gather_text(const std::string&) override { cannot_send(); }

 private:
  int rank_;
  int size_;
  bool nccl_;
};

StagePlans first_ranks(const PlannedJob& job) {
  StagePlans stages;
  for (Index stage = 0; stage < job.deck.parallel.pipeline; ++stage)
    stages.push_back(std::make_unique<RankPlan>(job, stage * (job.ranks / job.deck.parallel.pipeline)));
  return stages;
}

}  // namespace

bool PlannedJob::has_room_for(const Plan& plan) const {
  return memory_bytes == 0 || plan.memory.total() <= room_in(memory_bytes, backend.device());
}

RankPlan::RankPlan(const PlannedJob& job, Index rank)
    : job_(job),
      world_(std::make_unique<AbsentWorld>(job, rank)),
      mesh_(*world_, job.backend.device(), job.deck) {}

const Plan& RankPlan::make(Index packs_per_pass) {
  plan_ = std::make_unique<Plan>(job_.deck, DeckUse::train, job_.backend, mesh_, packs_per_pass,
                                 job_.largest_image);
  return *plan_;
}

StagePlans fit_stages(const PlannedJob& job) {
  StagePlans stages = first_ranks(job);
  const auto fit = [&](Index packs) {
    return std::ranges::all_of(stages,
                               [&](const auto& stage) { return job.has_room_for(stage->make(packs)); });
  };
  const std::vector<Index> sizes = pass_sizes(job.deck, stages.front()->mesh());
  // Memory grows with the pass, so the smallest settles a hopeless case at once.
  if (sizes.size() > 1 && !fit(sizes.back())) return {};
  if (std::ranges::none_of(sizes, fit)) return {};
  return stages;
}

StagePlans smallest_stages(const PlannedJob& job) {
  StagePlans stages = first_ranks(job);
  for (const auto& stage : stages) stage->make(pass_sizes(job.deck, stage->mesh()).back());
  return stages;
}

}  // namespace sheaf
