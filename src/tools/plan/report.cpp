#include "tools/plan/report.hpp"

#include <algorithm>

#include "backend/registry.hpp"
#include "core/error.hpp"
#include "engine/snapshot.hpp"
#include "engine/targets.hpp"
#include "engine/weights.hpp"
#include "tools/plan/run_start.hpp"
#include "tools/plan/target.hpp"
#include "tools/plan/token_text.hpp"
#include "train/inputs.hpp"
#include "train/waste.hpp"

namespace sheaf {
namespace {

std::vector<PlanReport::Source> describe_sources(const Deck& deck, const DataSet& data, const Log& log) {
  constexpr Index sample_tokens = 48;
  if (deck.data.synthetic) return {};
  const TokenText text(deck, log);
  std::vector<PlanReport::Source> sources;
  for (const DataPart& source : data.parts) {
    const Corpus& corpus = *source.corpus;
    std::vector<std::int32_t> tokens(std::min(corpus.length(0), sample_tokens));
    std::vector<std::int32_t> targets(tokens.size());
    corpus.read(0, 0, tokens, targets);
    sources.push_back({source.name, source.share, corpus.documents(), source.tokens, text.decode(tokens)});
  }
  return sources;
}

void describe_packs(PlanReport& report, const Deck& deck, const RankState& rank, std::span<const Pack> packs,
                    Index drawn) {
  report.pack_rows = deck.packing.token_budget;
  report.packs =
      place_packs(deck, rank.mesh(), rank.shape.microbatch, packs.first(std::min(drawn, std::ssize(packs))));
  report.fill_packs = std::ssize(packs);
  report.fill =
      static_cast<double>(tokens_in(packs)) / static_cast<double>(report.fill_packs * report.pack_rows);
}

PlanReport::Stage describe_stage(const Deck& deck, const RankState& rank, const Target& target,
                                 const Corpus& corpus, std::span<const Pack> step) {
  return {.rank = rank.mesh().rank(Group::world),
          .memory = rank.memory.sizes,
          .peak_bytes = rank.memory.total() + target.runtime_bytes() + nccl_bytes(deck, rank.mesh()),
          .host_bytes = deck.output.saves() ? Snapshot(rank, {}).bytes() : 0,
          .traffic = traffic_of(deck, rank, corpus, step)};
}

}  // namespace

PlanReport plan_deck(const Deck& deck, const PlanOptions& options, const Log& log) {
  const Target target(deck, options.gpu);
  const Hardware hardware = target.backend().hardware();
  PlanReport report{
      .device = hardware.name,
      .device_bytes = target.memory_bytes(),
      .runtime_bytes = target.runtime_bytes(),
      .ranks = options.ranks.value_or(std::min(fewest_ranks(deck.parallel), most_planned_ranks))};
  check_layout(deck.model.layout_needs(), deck.parallel, report.ranks);

  const std::unique_ptr<World> alone = single_world();
  const DataSet data = open_training_data(*alone, deck, log);
  const Corpus* corpus = data.corpus.get();
  const std::unique_ptr<Corpus> held_out = open_evaluation_data(*alone, deck, log).corpus;
  report.sources = describe_sources(deck, data, log);
  report.phase_after = deck.train.phase_after;
  const std::optional<RunState> start = phase_start(deck, data, log);
  if (start) report.length = measure_run(deck, *corpus, *start);

  // A run sizes its microbatch by what its backend knows of the memory, which may be nothing.
  PlannedJob job{deck,
                 target.backend(),
                 report.ranks,
                 std::max(corpus->largest_image(), held_out ? held_out->largest_image() : 0),
                 hardware.memory_bytes,
                 options.links};
  StagePlans stages = fit_stages(job);
  if (stages.empty()) stages = smallest_stages(job);
  job.memory_bytes = target.memory_bytes();
  report.misfit = misfit_of(job, stages);
  for (const auto& stage : stages) check_weights(stage->state().model.parameters, deck);

  const RankState& first = stages.front()->state();
  const Log describe = [&](std::string_view line) { report.description.emplace_back(line); };
  check_targets(deck, first.shape.tuning, first.model.encoder.has_value());
  describe_run(deck, first, describe);
  warn_of_waste(deck, first, schedule_of(deck, *corpus, start.value_or(RunState())), describe);
  report.nccl_bytes = nccl_bytes(deck, first.mesh());
  report.packs_per_pass = first.shape.microbatch.packs;
  const std::vector<Pack> packs = first_packs(deck, *corpus, start.value_or(RunState()));
  describe_packs(report, deck, first, packs, options.packs);
  const auto step = std::span(packs).first(std::min(deck.train.packs_per_step, std::ssize(packs)));
  for (const auto& stage : stages)
    report.stages.push_back(describe_stage(deck, stage->state(), target, *corpus, step));
  if (options.layouts == 0 || job.memory_bytes == 0) return report;
  report.fewest_ranks = fewest_fitting_ranks(job);
  if (!options.ranks) job.ranks = std::max(job.ranks, report.fewest_ranks.value_or(0));
  report.layout_ranks = job.ranks;
  report.layouts = fitting_layouts(job, target.flop_rate(), options.layouts);
  if (!report.fewest_ranks || *report.fewest_ranks == job.ranks) return report;
  job.ranks = *report.fewest_ranks;
  for (const FittingLayout& layout : fitting_layouts(job, target.flop_rate(), 1))
    report.fewest_overrides = layout.overrides;
  return report;
}

}  // namespace sheaf
