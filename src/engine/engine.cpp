#include "engine/engine.hpp"

#include <cmath>

#include "core/error.hpp"
#include "engine/snapshot.hpp"
#include "engine/targets.hpp"
#include "engine/weights.hpp"

namespace sheaf {

Engine::Engine(const Deck& deck, std::unique_ptr<RankState> rank, const Log& log, const Start& from)
    : deck_(deck),
      rank_(std::move(rank)),
      device_(rank_->mesh().device()),
      staged_{StagedStep(*rank_), StagedStep(*rank_)},
      graphs_(rank_->backend(), rank_->shape.trains
                                    ? scopes_to_capture(deck, rank_->backend(), rank_->mesh().world(), log)
                                    : std::set<Scope>()) {
  if (rank_->shape.trains) check_targets(deck, rank_->shape.tuning, rank_->model.encoder.has_value());
  rank_->allocate();
  for (auto& marker : ends_) marker = rank_->backend().marker();
  // Before the first collective, from which on a slow rank would count against the time-out.
  if (from.updates) restore_optimizer(*rank_, *from.saved, *from.updates);
  load_weights(*rank_, deck, from);
  restart_clock();
  graphs_.capture([&] { warm_up(); }, log);
  restart_clock();
}

Engine::~Engine() {
  // Work in flight uses our memory. After an error other ranks may never finish it, and the job is ending.
  if (in_flight() == 0 || (std::uncaught_exceptions() > 0 && rank_->mesh().size(Group::world) > 1)) return;
  try {
    end_of(submitted_ - 1).wait();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a failed device is already being reported
  }
}

/// Empty packs launch the same kernels as full ones, and a real step overwrites all that they leave. These
/// lengths of step put a first, a middle and a last microbatch in every buffer set of every stage.
void Engine::warm_up() {
  const Index most = rank_->shape.microbatches;
  const Index longest = std::min(most, microbatches_in_flight(rank_->mesh().keys(), 0, most) + 2);
  for (Index count = rank_->mesh().size(Group::world) > 1 ? 1 : std::min<Index>(longest, 2); count <= longest;
       ++count) {
    start({.microbatches = std::vector(count, HostMicrobatch(rank_->shape.microbatch))}, {.warm_up = 1}, true,
          nullptr);
    collect();
  }
}

void Engine::restart_clock() {
  end_of(submitted_ - 1).record();
  end_of(submitted_ - 1).wait();
}

void Engine::start(const Batch& batch, StepScalars scalars, bool trains, PartListener* listener) {
  if (in_flight() >= depth) fail("a step was submitted while {} were in flight", in_flight());
  scalars.targets = static_cast<double>(batch.own_targets);
  scalars.mtp_targets = static_cast<double>(batch.own_mtp_targets);
  scalars.mtp_scale = deck_.train.mtp_weight;
  scalars.image_digest = batch.images.digest;
  scalars.inverse_tokens = batch.tokens > 0 ? static_cast<float>(1 / static_cast<double>(batch.tokens)) : 0;
  staged_.at(submitted_ % depth).fill(batch, scalars, trains);
  if (rank_->mesh().size(Group::expert) > 1) settle(submitted_ - 1);
  enqueue(submitted_, listener);
  ++submitted_;
}

void Engine::enqueue(Index step, PartListener* listener) {
  StagedStep& staged = staged_.at(step % depth);
  staged.expert_rounds = policy_.rounds();
  const bool graphed = staged.trains && !staged.expert_rounds.recomputes();
  const PartListener::Attached attached(listener);
  Step(*rank_, staged, graphed ? &graphs_ : nullptr).enqueue();
  if (listener != nullptr) listener->step_enqueued();
  end_of(step).record();
}

void Engine::settle(Index step) {
  for (; settled_ <= step; ++settled_) {
    StagedStep& staged = staged_.at(settled_ % depth);
    const Overflow& overflow = staged.totals->sums.overflow;
    end_of(settled_).wait();
    staged.redone = overflow.lost != 0;
    while (overflow.lost != 0) {  // the device has held back the update
      policy_.widen(overflow);
      enqueue(settled_, nullptr);
      end_of(settled_).wait();
    }
    policy_.finish(overflow, staged.redone, staged.trains && staged.scalars->warm_up == 0);
  }
}

void Engine::submit(const Batch& batch, double learning_rate, PartListener* listener, const Votes& votes) {
  if (!rank_->shape.trains) fail("this run was planned for evaluation, and cannot train");
  start(batch, {.learning_rate = static_cast<float>(learning_rate), .votes = votes}, true, listener);
}

void Engine::submit_forward(const Batch& batch, const Votes& votes) {
  start(batch, {.votes = votes}, false, nullptr);
}

StepResult Engine::collect() {
  if (in_flight() == 0) fail("no step is in flight");
  const Index step = collected_;
  const StagedStep& staged = staged_.at(step % depth);
  settle(step);
  ++collected_;
  const StepTotals& totals = *staged.totals;
  if (totals.sums.image_digests !=
      staged.scalars->image_digest * static_cast<double>(rank_->mesh().size(Group::world)))
    fail("the ranks disagree on which of them encodes each image; do all nodes see the same files?");
  return {.loss_sum = totals.sums.loss,
          .targets = static_cast<Index>(totals.targets),
          .mtp_loss_sum = totals.sums.mtp_loss,
          .mtp_targets = static_cast<Index>(totals.mtp_targets),
          .router_loss = totals.sums.router_loss,
          .gradient_norm = std::sqrt(totals.sums.gradient_squares),
          .applied = totals.applied != 0,
          .redone = staged.redone,
          .in_rounds = staged.expert_rounds.recomputes(),
          .seconds = end_of(step).seconds_since(end_of(step - 1)),
          .votes = totals.sums.votes,
          .experts = staged.trains ? rank_->model.loads.summarize(staged.loads) : LoadSummary()};
}

std::vector<float> Engine::token_losses() const {
  const Microbatch& mb = rank_->buffers.in_flight.front();
  return device_.download(mb.token_losses, mb.table().rows);
}

std::vector<float> Engine::logits(Index row) const {
  const Index vocabulary = deck_.model.vocabulary;
  const Device::Block block =
      device_.allocate("Engine::logits", round_up(vocabulary, 8) * size_of(DType::f32));
  const Matrix out{block.get(), DType::f32, 1, vocabulary, round_up(vocabulary, 8)};
  rank_->model.decoder.logits(rank_->buffers.in_flight.front(), row, out);
  return device_.download(static_cast<const float*>(out.data), vocabulary);
}

}  // namespace sheaf
