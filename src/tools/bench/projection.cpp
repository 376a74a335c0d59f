#include "tools/bench/projection.hpp"

#include <algorithm>
#include <utility>

#include "backend/registry.hpp"
#include "engine/engine.hpp"
#include "parallel/pipeline.hpp"
#include "parallel/stage_balance.hpp"
#include "tools/plan/rank_plan.hpp"
#include "train/inputs.hpp"
#include "train/schedule.hpp"

namespace sheaf {
namespace {

constexpr Index default_steps = 4;

/// Has the first of the stage's routed layers take the worst load. Returns those layers.
std::set<Index> force_loads(RankState& rank, const ProjectionOptions& options) {
  const auto ranks = static_cast<double>(rank.mesh().size(Group::expert));
  const double worst = std::max(options.mean_load, options.worst_load);
  if (worst > ranks) {
    reject_input("a rank cannot have {} times the mean load, since parallel.expert is {}", worst, ranks);
  }
  std::set<Index> layers;
  for (const Parameter& parameter : rank.model.parameters.all()) {
    if (parameter.is_router && ranks > 1) layers.insert(parameter.layer);
  }
  const auto count = static_cast<double>(layers.size());
  for (const Index layer : layers) {
    const double load = count == 1 ? options.mean_load
                        : layer == *layers.begin()
                            ? worst
                            : std::max(0.0, (options.mean_load * count - worst) / (count - 1));
    rank.model.loads.forced[layer] = static_cast<float>(load);
  }
  return layers;
}

std::vector<double> counted_loads(const RankState& rank, const std::set<Index>& layers) {
  const Index experts = rank.model.loads.shape().back();
  const Index ranks = rank.mesh().size(Group::expert);
  std::vector<double> loads;
  for (const Index layer : layers) {
    const std::vector<std::int32_t> counts =
        rank.mesh().device().download(rank.model.loads.previous(layer), experts);
    const double all = std::accumulate(counts.begin(), counts.end(), 0.0);
    const double own = std::accumulate(counts.begin(), counts.begin() + experts / ranks, 0.0);
    if (all > 0) loads.push_back(own / all * static_cast<double>(ranks));
  }
  return loads;
}

class Projector {
 public:
  Projector(const Device& device, const Deck& deck, const ProjectionOptions& options, Index steps,
            const Log& log)
      : options_(options),
        steps_(steps),
        log_(log),
        backend_(make_backend(deck.backend, device)),
        corpus_(open_training_data(*single_world(), deck, log).corpus),
        packs_(StepPacks(*corpus_, deck.packing, order_of(deck, {})).next()) {
    result_.device = backend_->hardware().name;
  }

  void add(const std::string& name, const Deck& deck, const Links& links) {
    const PlannedJob job{
        deck, *backend_, options_.ranks.value(), corpus_->largest_image(), backend_->hardware().memory_bytes,
        links};
    const StagePlans stages = fit_stages(job);
    if (stages.empty()) reject_input("the run does not fit: {}", misfit_of(job, smallest_stages(job)));
    if (result_.settings.empty()) describe_run(deck, stages.front()->state(), log_);
    Projection::Setting setting{name};
    for (const auto& stage : stages) setting.stages.push_back(run(deck, *stage, setting));

    // The slowest rank sets the pace, and waits for the others as long as the timetable has it idle.
    double slowest = 0;
    double other = 0;
    for (const Projection::Stage& stage : setting.stages) {
      slowest = std::max(slowest, stage.pass_seconds);
      other = std::max(other, stage.other_seconds);
      setting.bubble_seconds += stage.pass_seconds;
    }
    const double idle_passes =
        step_length(deck.parallel, result_.passes) - static_cast<double>(result_.passes);
    setting.bubble_seconds = (setting.bubble_seconds - slowest) * idle_passes /
                             static_cast<double>(std::max<Index>(1, deck.parallel.pipeline - 1));
    // Interleaved stages of unequal work also wait for each other in every tick.
    setting.bubble_seconds += (tick_stretch(deck.model.layout_needs(), deck.parallel) - 1) * slowest *
                              static_cast<double>(result_.passes);
    setting.seconds = static_cast<double>(result_.passes) * slowest + setting.bubble_seconds + other;
    result_.settings.push_back(std::move(setting));
  }

  const Projection& result() const { return result_; }

 private:
  Projection::Stage run(const Deck& deck, RankPlan& plan, Projection::Setting& setting) {
    const Mesh& mesh = plan.mesh();
    const std::set<Index> routed = force_loads(plan.state(), options_);
    Projection::Stage stage{mesh.rank(Group::world), plan.state().memory.total() + nccl_bytes(deck, mesh)};
    const Device::Block nccl = mesh.device().allocate("StandIn::nccl", nccl_bytes(deck, mesh));
    Engine engine(deck, plan.take_state(), [](std::string_view) {});
    const Batch batch = make_batch(*corpus_, engine.batch_layout(), packs_);
    const Index passes = result_.passes = std::ssize(batch.microbatches);
    result_.tokens = batch.tokens;

    // Two short steps, which both fill and drain the pipeline, differ by passes of its steady state.
    const Index unit = 2 * std::max<Index>(2, mesh.size(Group::pipeline));
    const Index longer = std::min(passes, 2 * unit);
    const Index shorter = longer > unit ? unit : longer / 2;
    const double of_longer = seconds_of(engine, batch, longer, setting);
    stage.loads = counted_loads(engine.rank(), routed);
    const double of_shorter = shorter > 0 ? seconds_of(engine, batch, shorter, setting) : 0;
    stage.pass_seconds = std::clamp((of_longer - of_shorter) / static_cast<double>(longer - shorter), 0.0,
                                    of_longer / static_cast<double>(longer));
    stage.other_seconds = of_longer - static_cast<double>(longer) * stage.pass_seconds;
    log_(fmt::format("{}: rank {} took {:.1f} ms for {} passes, and {:.1f} ms for {}", setting.name,
                     stage.rank, 1e3 * of_shorter, shorter, 1e3 * of_longer, longer));
    return stage;
  }

  double seconds_of(Engine& engine, Batch batch, Index passes, Projection::Setting& setting) const {
    batch.microbatches.erase(batch.microbatches.begin() + passes, batch.microbatches.end());
    std::vector<StepResult> results;
    engine.restart_clock();
    for (Index step = 0; step < steps_; ++step) {
      engine.submit(batch, 0);  // at a rate of 0, since the gradients mean nothing
      if (engine.is_full()) results.push_back(engine.collect());
    }
    while (engine.in_flight() > 0) results.push_back(engine.collect());

    const Index untimed = std::max<Index>(1, steps_ / 4);
    double seconds = 0;
    for (Index step = 0; const StepResult& result : results) {
      if (!result.applied) fail("a step has a non-finite gradient, so its time would mean nothing");
      setting.redone += result.redone ? 1 : 0;
      seconds += step++ < untimed ? 0 : result.seconds;
    }
    setting.steps += steps_;
    return seconds / static_cast<double>(steps_ - untimed);
  }

  const ProjectionOptions& options_;
  Index steps_;
  const Log& log_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Corpus> corpus_;
  std::vector<Pack> packs_;
  Projection result_;
};

}  // namespace

Projection project_deck(const Device& device, const Deck& given, const ProjectionOptions& options,
                        const BenchOptions& bench, const Log& log) {
  if (!(options.mean_load > 0)) reject_input("--load must be above 0");
  if (options.worst_load != 0 && !(options.worst_load >= options.mean_load))
    reject_input("--worst-load, {}, is below --load, {}", options.worst_load, options.mean_load);
  Deck deck = given;
  deck.train.steps = 1;
  deck.train.epochs = deck.train.tokens = std::nullopt;
  Projector projector(device, deck, options, bench.steps.value_or(default_steps), log);
  // One rank would read only its own share of a folder.
  deck.model_folder = deck.lora.from = "";
  projector.add("as in the deck", deck, options.links);
  if (bench.deck_only) return projector.result();
  projector.add("free links", deck, {.are_free = true});
  if (std::exchange(deck.parallel.overlap, false)) projector.add("no overlap", deck, options.links);
  return projector.result();
}

}  // namespace sheaf
