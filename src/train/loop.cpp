#include "train/loop.hpp"

#include <algorithm>
#include <deque>
#include <functional>
#include <limits>
#include <numeric>

#include "batch/feeder.hpp"
#include "core/error.hpp"

namespace sheaf {
namespace {

/// What the host knows of a step before it runs.
StepMetrics describe(const Deck& deck, const RankState& rank, const Batch& batch) {
  const Mesh& mesh = rank.mesh();
  const Tuning& tuning = rank.shape.tuning;
  const ModelSpec& model = deck.model;
  const auto tokens = static_cast<double>(batch.tokens);
  const auto ranks = static_cast<double>(mesh.size(Group::world));
  Flops flops = tuning.flops(model, tokens, batch.length_squares);
  flops.parts.at(static_cast<std::size_t>(Part::vision)) =
      tuning.encoder_flops(model, batch.images.patches, batch.images.frame_squares);
  for (double& part : flops.parts) part /= ranks;
  return {{.tokens = batch.tokens,
           .fill = tokens / static_cast<double>(batch.packs * deck.packing.token_budget),
           .rank = mesh.world().rank()},
          flops.parts};
}

/// The head's work counts only for rows with a target, and only the step's result has those of all ranks.
void total_flops(const ModelSpec& model, const StepResult& result, StepMetrics& metrics) {
  const Index rows = std::max<Index>(metrics.tokens, 1) * (model.has_mtp ? 2 : 1);
  metrics.part_flops.at(static_cast<std::size_t>(Part::head)) *=
      static_cast<double>(result.targets + result.mtp_targets) / static_cast<double>(rows);
  metrics.flops = std::accumulate(metrics.part_flops.begin(), metrics.part_flops.end(), 0.0);
}

StepMetrics left_out(const Mesh& mesh) {
  constexpr double none = std::numeric_limits<double>::quiet_NaN();
  StepMetrics metrics{
      {.loss = none, .aux_loss = none, .grad_norm = none, .skipped = true, .rank = mesh.world().rank()}};
  metrics.left_out = true;
  return metrics;
}

/// Lets the steps in flight end before bad data ends the run, so that they can be saved.
Batch settle(Skips& skips, DraftBatch draft, std::string_view occasion, const Engine& engine,
             const std::function<void()>& finish_oldest) {
  try {
    return skips.settle(std::move(draft), occasion);
  } catch (const BadData&) {
    while (engine.in_flight() > 0) finish_oldest();
    throw;
  }
}

/// The loss is a sum here. Nothing if `control` cuts it short.
std::optional<SetLoss> sum_losses(Engine& engine, const Corpus& corpus, LoopControl& control,
                                  const Log& log) {
  const Deck& deck = engine.deck();
  Feeder feeder(corpus, engine.batch_layout(), {.packs_per_step = deck.train.packs_per_step, .epochs = 1});
  Skips skips(corpus, engine.batch_layout(), deck, {}, log);
  double loss_sum = 0;
  Index targets = 0;
  bool goes_on = true;
  const auto finish_oldest = [&] {
    const StepResult result = engine.collect();
    loss_sum += result.loss_sum;
    targets += result.targets;
    goes_on = control.hear(result.votes);
  };
  std::optional<DraftBatch> draft;
  while ((draft = feeder.next()) && goes_on) {
    const Batch batch = settle(skips, std::move(*draft), "evaluation", engine, finish_oldest);
    engine.submit_forward(batch, control.vote());
    if (engine.is_full()) finish_oldest();
  }
  while (engine.in_flight() > 0) finish_oldest();
  if (draft) return std::nullopt;
  return SetLoss{"", loss_sum, targets};
}

}  // namespace

void run_steps(Engine& engine, const Corpus& corpus, LoopControl& control, const Log& log, RunState& state,
               PartListener* listener) {
  const Deck& deck = engine.deck();
  const TrainKeys& keys = deck.train;
  Feeder feeder(corpus, engine.batch_layout(), order_of(deck, state));
  Skips skips(corpus, engine.batch_layout(), deck, state.skipped, log);
  RunSchedule schedule = schedule_of(deck, corpus, state);
  std::deque<StepMetrics> in_flight;
  Index& bad_steps = state.bad_steps;

  const auto finish_oldest = [&] {
    const StepResult result = engine.collect();
    StepMetrics metrics = in_flight.front();
    in_flight.pop_front();
    metrics.targets = result.targets;
    total_flops(deck.model, result, metrics);
    metrics.loss = result.loss_sum / static_cast<double>(metrics.targets);
    if (deck.model.has_mtp) metrics.mtp_loss = result.mtp_loss_sum / static_cast<double>(result.mtp_targets);
    metrics.aux_loss = result.router_loss;
    metrics.grad_norm = result.gradient_norm;
    metrics.seconds = result.seconds;
    metrics.skipped = !result.applied;
    metrics.redone = result.redone;
    metrics.in_rounds = result.in_rounds;
    metrics.expert_loads = result.experts.busiest_over_mean;
    metrics.dead_experts = result.experts.dead;
    control.record(metrics);
    control.hear(result.votes);
    state.updates += result.applied ? 1 : 0;
    bad_steps = result.applied ? 0 : bad_steps + 1;
    if (bad_steps == 0) return;
    log(fmt::format(
        "step {}: the loss or its gradient is not finite, so weights and optimizer state stay as they were",
        metrics.step));
    if (bad_steps >= keys.max_bad_steps) {
      throw Diverged(fmt::format(
          "stopped after {} steps in a row with a non-finite gradient; check the weights, or lower "
          "optimizer.lr",
          bad_steps));
    }
  };

  engine.restart_clock();
  while (!schedule.is_finished()) {
    std::optional<DraftBatch> draft = feeder.next();
    if (!draft) break;
    const Index step = schedule.steps() + 1;
    const Index epoch = draft->epoch;
    const DataPosition next = draft->next;
    const Index tokens = tokens_in(draft->packs);  // skipped records keep the schedule unchanged
    const auto advance = [&](StepMetrics metrics) {
      metrics.step = step;
      metrics.epoch = epoch + 1;
      metrics.lr = schedule.learning_rate();
      schedule.advance(tokens);
      metrics.progress = schedule.progress();
      metrics.total_tokens = schedule.state().tokens;
      state.schedule = schedule.state();
      state.data = next;
      return metrics;
    };
    if (std::ranges::any_of(keys.skip_steps, [&](const IndexRange& range) { return range.contains(step); })) {
      while (!in_flight.empty()) finish_oldest();
      control.record(advance(left_out(engine.rank().mesh())));
      state.skipped_steps.push_back(step);
      log(fmt::format("step {:>6}       skipped with its {} tokens, as train.skip_steps asks", step, tokens));
      engine.restart_clock();
    } else {
      const Batch batch =
          settle(skips, std::move(*draft), fmt::format("step {}", step), engine, finish_oldest);
      if (skips.documents().size() != state.skipped.size()) state.skipped = skips.documents();
      in_flight.push_back(advance(describe(deck, engine.rank(), batch)));
      engine.submit(batch, in_flight.back().lr, listener, control.vote());
      if (engine.is_full()) finish_oldest();
    }

    if (!schedule.is_finished() && control.wants_pause(schedule.steps())) {
      while (!in_flight.empty()) finish_oldest();
      if (!control.pause()) return;
      engine.restart_clock();
    }
  }
  while (!in_flight.empty()) finish_oldest();
  state.finished = true;
}

std::vector<StepMetrics> run_steps(Engine& engine, const Corpus& corpus, const Log& log,
                                   PartListener* listener) {
  struct Recorder final : LoopControl {
    void record(const StepMetrics& metrics) override { steps.push_back(metrics); }
    std::vector<StepMetrics> steps;
  } recorder;
  RunState state;
  run_steps(engine, corpus, recorder, log, state, listener);
  return recorder.steps;
}

std::optional<EvalMetrics> evaluate(Engine& engine, std::span<const DataPart> sets, LoopControl& control,
                                    const Log& log) {
  EvalMetrics all;
  for (const DataPart& set : sets) {
    const std::optional<SetLoss> sum = sum_losses(engine, *set.corpus, control, log);
    if (!sum) return std::nullopt;
    all.loss += sum->loss;
    all.targets += sum->targets;
    if (!set.name.empty())
      all.sets.push_back({set.name, sum->loss / static_cast<double>(sum->targets), sum->targets});
  }
  all.loss /= static_cast<double>(all.targets);
  return all;
}

EvalMetrics evaluate(Engine& engine, const Corpus& corpus, const Log& log) {
  LoopControl passive;
  return evaluate(engine, std::array{DataPart{.corpus = &corpus}}, passive, log).value_or(EvalMetrics{});
}

}  // namespace sheaf
