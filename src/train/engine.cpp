#include "train/engine.hpp"

#include <cmath>

#include "core/error.hpp"
#include "kernels/adamw.hpp"
#include "kernels/pieces.hpp"
#include "kernels/reduce.hpp"
#include "kernels/rotary.hpp"
#include "train/weights.hpp"

namespace sheaf {
namespace {

constexpr Region update_region{Scope::step, Region::Phase::update};

std::vector<Region> training_regions(const Plan& plan) {
  std::vector<Region> regions = plan.decoder.regions();
  regions.insert(regions.end(), {{Scope::step, Region::Phase::first_backward}, update_region});
  return regions;
}

float inverse(Index count) { return count > 0 ? static_cast<float>(1 / static_cast<double>(count)) : 0; }

template <class T>
void stage(const Device& device, std::span<const T> values, T* staging, T* target) {
  std::ranges::copy(values, staging);
  device.copy_staged(target, staging, static_cast<Index>(values.size_bytes()));
}

}  // namespace

Engine::Engine(std::unique_ptr<Plan> plan, const Log& log)
    : plan_(std::move(plan)),
      device_(plan_->backend.device()),
      buffers_(plan_->memory.allocate(device_)),
      graphs_(plan_->backend, plan_->use == DeckUse::train ? scopes_to_capture(plan_->deck, plan_->backend,
                                                                               training_regions(*plan_), log)
                                                           : std::set<Scope>{}) {
  const Deck& deck = plan_->deck;
  Arena counter;
  lay_out_slots(counter);
  staging_ = device_.allocate_staging("Engine::staging", counter.peak());
  Arena staging(staging_.get());
  lay_out_slots(staging);
  for (auto& marker : ends_) marker = plan_->backend.marker();

  device_.upload<float>(buffers_.inverse_frequencies, deck.model.attention.inverse_frequencies);
  if (deck.model_folder.empty()) {
    draw_weights(device_, plan_->decoder.parameters(), deck.train.seed);
  } else {
    load_weights(device_, plan_->decoder.parameters(), deck.model_folder);
  }

  // Empty packs launch the same kernels as full ones. The first real pass overwrites all that they leave.
  restart_clock();
  const bool later_passes = plan_->passes_per_step() > 1;
  const auto rehearse = [&] {
    enqueue_step({.passes = std::vector(later_passes ? 2 : 1, PassData(plan_->shape))}, {.rehearsal = 1},
                 nullptr);
    collect();
  };
  graphs_.capture(rehearse, training_regions(*plan_), later_passes, log);
  restart_clock();
}

Engine::~Engine() {
  // Work in flight uses our memory. If the device has failed, that is already being reported.
  try {
    if (in_flight() > 0) end_of(submitted_ - 1).wait();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

void Engine::lay_out_slots(Arena& arena) {
  const Index passes = plan_->passes_per_step();
  for (Slot& slot : slots_) {
    slot = {arena.take<StepScalars>(1), arena.take<StepTotals>(1),
            arena.take<Piece>(passes * plan_->shape.slots()),
            arena.take<std::int32_t>(passes * 3 * plan_->shape.rows())};
  }
}

void Engine::restart_clock() { end_of(submitted_ - 1).record(); }

void Engine::begin_step(const StepScalars& scalars) {
  if (in_flight() >= depth) fail("a step was submitted while {} were in flight", in_flight());
  stage(device_, std::span(&scalars, 1), slots_.at(submitted_ % depth).scalars, buffers_.scalars);
}

Pass Engine::load_pass(const PassData& data, Index index) {
  if (index >= plan_->passes_per_step())
    fail("a batch has more passes than the plan's {}", plan_->passes_per_step());
  const Slot& slot = slots_.at(submitted_ % depth);
  Pass pass = buffers_.pass;
  stage<Piece>(device_, data.pieces, slot.pieces + index * std::ssize(data.pieces), pass.table.pieces);
  stage<std::int32_t>(device_, data.rows, slot.rows + index * std::ssize(data.rows), buffers_.pass_rows);
  if (!plan_->deck.packing.is_static) {
    // Whole chunks, so that the backend meets few different sizes.
    pass.table.rows = std::min(pass.table.rows, round_up(std::max<Index>(data.counts.rows, 1), chunk_rows));
  }
  pass.accumulate = index > 0;
  return pass;
}

void Engine::run_pass(const Pass& pass, bool backward) const {
  index_pieces(device_, pass.table);
  rotary_angles(device_, pass.table, buffers_.inverse_frequencies, pass.angles);
  device_.fill(pass.router_losses, 0, pass.table.rows * size_of(DType::f32));
  backward ? plan_->decoder.forward_backward(pass) : plan_->decoder.forward(pass);
  add_pass_losses(device_, pass.token_losses, pass.router_losses, pass.table.rows, pass.accumulate,
                  buffers_.totals);
}

void Engine::update(PartListener* listener) const {
  const OptimizerKeys& keys = plan_->deck.optimizer;
  const AdamwSettings settings{keys.betas[0], keys.betas[1], keys.eps, keys.clip};
  sum_squares(device_, buffers_.gradients, buffers_.gradient_count, &buffers_.totals->gradient_squares);
  prepare_update(device_, settings, buffers_.scalars, buffers_.totals);
  for (const Role role : Parameters::roles) {
    const FlatRange& range = plan_->decoder.parameters().flat(role);
    const Index first = range.grad - buffers_.gradients;
    adamw(device_, settings, buffers_.totals,
          {range.weights, range.grad, buffers_.mean + first, buffers_.variance + first,
           role == Role::spared_vector ? 0 : static_cast<float>(keys.weight_decay)});
  }
  if (listener != nullptr) listener->enqueued(Part::optimizer, (4 + 28) * buffers_.gradient_count);
}

void Engine::end_step() {
  device_.copy_staged(slots_.at(submitted_ % depth).totals, buffers_.totals, sizeof(StepTotals));
  end_of(submitted_++).record();
}

void Engine::enqueue_step(const Batch& batch, const StepScalars& scalars, PartListener* listener) {
  begin_step(scalars);
  for (Index index = 0; const PassData& data : batch.passes) {
    Pass pass = load_pass(data, index++);
    pass.regions = &graphs_;
    pass.listener = listener;
    pass.backward_region(Scope::step, 0, [&] { run_pass(pass, true); });
  }
  graphs_.run(update_region, [&] { update(listener); });
  end_step();
}

void Engine::submit(const Batch& batch, double learning_rate, PartListener* listener) {
  if (plan_->use != DeckUse::train) fail("this run was planned for evaluation, and cannot train");
  enqueue_step(batch, {inverse(batch.targets), inverse(batch.tokens), static_cast<float>(learning_rate)},
               listener);
}

void Engine::submit_forward(const Batch& batch) {
  begin_step({});
  for (Index index = 0; const PassData& data : batch.passes) run_pass(load_pass(data, index++), false);
  end_step();
}

StepResult Engine::collect() {
  if (in_flight() == 0) fail("no step is in flight");
  const Index step = collected_++;
  end_of(step).wait();
  const StepTotals& totals = *slots_.at(step % depth).totals;
  return {totals.loss, totals.router_loss, std::sqrt(totals.gradient_squares), totals.applied != 0,
          end_of(step).seconds_since(end_of(step - 1))};
}

std::vector<float> Engine::token_losses() const {
  return device_.download(buffers_.pass.token_losses, plan_->shape.rows());
}

}  // namespace sheaf
