#include "tools/bench/bench_run.hpp"

#include <fmt/format.h>

#include <cmath>
#include <functional>
#include <sstream>

#include "core/error.hpp"

namespace sheaf {
namespace {

constexpr GraphKeys eager{.automatic = false};
constexpr Index most_profiled_steps = 8;

constexpr std::array<const char*, part_count> part_names{
    "dense products", "attention", "delta mixer", "experts",        "head and loss", "norms and RoPE",
    "gates",          "routing",   "embedding",   "vision encoder", "exchanges",     "optimizer"};

StepRange timed_among(Index steps) { return {std::max<Index>(1, steps / 4) + 1, steps}; }

/// Every rank's value, by rank.
std::vector<double> gather(World& world, double own) {
  std::vector<double> all;
  for (const std::string& text : world.gather_text(fmt::format("{}", own)))
    std::istringstream(text) >> all.emplace_back();
  return all;
}

double mean_of(std::span<const double> values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

}  // namespace

struct BenchRunner::Variant {
  std::string name;
  bool is_static;
  GraphKeys graphs;
};

struct BenchRunner::Steps {
  std::vector<StepMetrics> all;
  bool has_graphs = false;
  Index recomputed_blocks = 0;

  template <class Field>
  double mean(StepRange range, Field field) const {
    double sum = 0;
    for (Index step = range.first; step <= range.last; ++step)
      sum += static_cast<double>(std::invoke(field, all.at(step - 1)));
    return sum / static_cast<double>(range.last - range.first + 1);
  }

  StepTime time(const std::string& name, StepRange range) const {
    const double seconds = mean(range, &StepMetrics::seconds);
    StepTime time{.name = name,
                  .ms = 1e3 * seconds,
                  .tokens_per_s = mean(range, &StepMetrics::tokens) / seconds,
                  .tflops = 1e-12 * mean(range, &StepMetrics::flops) / seconds,
                  .grad_norm = all.front().grad_norm};
    for (Index step = 0; step < std::min(range.last, kept_losses); ++step)
      time.losses.push_back(all.at(step).loss);
    return time;
  }
};

BenchRunner::BenchRunner(Deck deck, const Corpus& corpus, Backend& backend, const Mesh& mesh, const Log& log)
    : deck_(std::move(deck)), corpus_(corpus), backend_(backend), mesh_(mesh), log_(log) {
  const std::unique_ptr<RankState> rank =
      plan_rank(deck_, DeckUse::train, backend_, mesh_, corpus_.largest_image());
  describe_run(deck_, *rank, log_);
  for (const Operations::Choice& choice : rank->model.operations.choices()) {
    if (choice.declined.empty()) continue;
    reject_input("the {} backend declines {} for this deck: {}", backend_.name(), choice.operation,
                 choice.declined);
  }
  type_ = rank->shape.type;
  precision_ = rank->shape.precision();
  for (std::size_t part = 0; part < part_count; ++part)
    fp8_shares_.at(part) = rank->model.operations.fp8_share(static_cast<Part>(part));
  deck_.train.packs_per_pass = rank->shape.microbatch.packs;
}

/// The second variant, eager with static padding, is the baseline.
std::vector<BenchRunner::Variant> BenchRunner::variants() const {
  std::vector<Variant> all{{"eager, no static pad", false, eager},
                           {"eager, static pad (baseline)", true, eager}};
  if (!backend_.can_capture() || !mesh_.world().can_capture()) return all;
  all.push_back({"graph attn", true, {.automatic = false, .attn = true}});
  if (deck_.model.uses(Scope::moe_router)) {
    all.push_back({"graph moe_router", true, {.automatic = false, .moe_router = true}});
    all.push_back({"graph attn + moe_router", true, {.automatic = false, .attn = true, .moe_router = true}});
    all.push_back({"graph attn + moe_router + moe_preprocess",
                   true,
                   {.automatic = false, .attn = true, .moe_router = true, .moe_preprocess = true}});
  }
  if (deck_.model.uses(Scope::mlp)) {
    all.push_back({"graph attn + mlp", true, {.automatic = false, .attn = true, .mlp = true}});
  }
  all.push_back({"graph step", true, {.automatic = false, .step = true}});
  return all;
}

BenchRunner::Steps BenchRunner::run(const Variant& variant, Index steps, PartListener* listener) const {
  Deck deck = deck_;
  deck.packing.is_static = variant.is_static;
  deck.graphs = variant.graphs;
  deck.train.steps = steps;
  Engine engine(
      deck, plan_rank(deck, DeckUse::train, backend_, mesh_, corpus_.largest_image()),
      listener == nullptr ? log_ : [](std::string_view) {});
  Steps result{run_steps(engine, corpus_, log_, listener)};
  for (const StepMetrics& metrics : result.all) {
    if (metrics.skipped)
      fail("step {} has a non-finite gradient, so its time would mean nothing", metrics.step);
  }
  result.has_graphs = engine.graphs().replays() > 0;
  const double by_stage =
      mean_of(gather(mesh_.world(), static_cast<double>(engine.rank().shape.recomputed.size())));
  result.recomputed_blocks = std::llround(by_stage * static_cast<double>(mesh_.size(Group::pipeline)));
  return result;
}

BenchRun BenchRunner::measure(bool deck_only, Roofline& roofline) const {
  const Index length = deck_.train.steps.value_or(0);
  const bool is_static = deck_.packing.is_static;
  BenchRun result{.backend = backend_.name(),
                  .precision = precision_,
                  .packs_per_pass = deck_.train.packs_per_pass.value_or(0),
                  .blocks = std::ssize(deck_.model.layers) * blocks_per_layer,
                  .timed = timed_among(length),
                  .baseline = deck_only ? 0U : 1U,
                  .profiled = timed_among(std::min(length, most_profiled_steps))};
  PartProfile profile(backend_, mesh_.size(Group::world), result.profiled.first, result.profiled.last);
  std::optional<Steps> profiled;
  for (const Variant& variant :
       deck_only ? std::vector<Variant>{{"as in the deck", is_static, deck_.graphs}} : variants()) {
    // On a CPU the markers cost no synchronization, so the parts need no profiled run of their own.
    const bool gives_parts = Device::is_host() && variant.is_static == is_static;
    const Steps steps = run(variant, length, gives_parts ? &profile : nullptr);
    if (gives_parts) profiled = steps;
    const char* ending = !deck_only ? "" : steps.has_graphs ? ", with graphs" : ", eager";
    result.steps.push_back(steps.time(variant.name + ending, result.timed));
    result.recomputed_blocks = steps.recomputed_blocks;
    result.fill = steps.mean(result.timed, &StepMetrics::fill);
    result.expert_load = steps.all.back().expert_load();
  }
  if (!profiled) profiled = run({"", is_static, eager}, result.profiled.last, &profile);

  roofline.set_peaks(result, type_, deck_.precision == Precision::fp8);
  result.parts = parts(profile, *profiled, result);
  return result;
}

/// Means over all ranks, as the FLOPs are. Each rank's parts add up to the step, so the means do too.
std::vector<PartTime> BenchRunner::parts(const PartProfile& profile, const Steps& steps,
                                         const BenchRun& run) const {
  World& world = mesh_.world();
  const auto costs = profile.costs();
  const Index stages = mesh_.size(Group::pipeline);
  const Index stage_ranks = world.size() / stages;
  std::vector<PartTime> times;
  for (std::size_t part = 0; part < part_count; ++part) {
    const std::vector<double> ms = gather(world, 1e3 * costs.at(part).seconds);
    const double bytes = mean_of(gather(world, costs.at(part).bytes));
    const double flops =
        steps.mean(run.profiled, [&](const StepMetrics& step) { return step.part_flops.at(part); });
    const double in_fp8 = std::ranges::max(gather(world, fp8_shares_.at(part))) * flops;
    if (mean_of(ms) <= 0) continue;
    const double by_flops =
        1e-9 * ((flops - in_fp8) / run.peak_tflops + (in_fp8 > 0 ? in_fp8 / run.peak_fp8_tflops : 0));
    const double by_bytes = 1e-6 * bytes / run.copy_gb_per_s;
    PartTime& time = times.emplace_back(PartTime{.name = part_names.at(part),
                                                 .ms = mean_of(ms),
                                                 .floor_ms = std::max(by_flops, by_bytes),
                                                 .bound_by = by_flops > by_bytes ? "FLOPs" : "bytes"});
    for (Index stage = 0; stages > 1 && stage < stages; ++stage)
      time.stage_ms.push_back(mean_of(std::span(ms).subspan(stage * stage_ranks, stage_ranks)));
  }
  return times;
}

}  // namespace sheaf
