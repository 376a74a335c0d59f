#include "train/supervisor.hpp"

#include <cmath>

#include "core/error.hpp"

namespace sheaf {
namespace {

bool is_multiple(Index step, Index every) { return every > 0 && step % every == 0; }

double minutes_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double, std::ratio<60>>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

Supervisor::Supervisor(Engine& engine, const Parts& parts, const RunOptions& options, const Log& log)
    : engine_(engine),
      deck_(engine.plan().deck),
      parts_(parts),
      options_(options),
      log_(log),
      progress_(log, schedule_of(deck_, parts.corpus, parts.start).progress()),
      saved_step_(parts.start.step()) {
  if (parts.lock != nullptr) journal_.emplace(engine.plan(), saved_step_, parts.held_out != nullptr, log);
  if (deck_.output.saves()) saver_.emplace(engine.plan(), parts.origin, parts.carried, parts.lock, log);
}

RunStatus Supervisor::run() {
  RunState state = parts_.start;
  bool is_evaluated = parts_.start_is_evaluated || evaluate_if_due(state);
  if (!state.finished && !must_stop(state.step())) {
    const auto on_step = [this](const StepMetrics& metrics) { record(metrics); };
    state = run_steps(engine_, parts_.corpus, {.on_step = on_step, .control = this}, log_, state);
    save(state);
    if (saver_) saver_->finish();
    if (state.finished) is_evaluated = evaluate_if_due(state);
  }
  if (state.finished && is_evaluated) return RunStatus::finished;
  log_(fmt::format("{} after step {}; {}", interrupted_ ? "interrupted" : "stopped", state.step(),
                   saver_ ? "the same deck continues from there" : "this run saves no checkpoints"));
  return interrupted_ ? RunStatus::interrupted : RunStatus::stopped;
}

Votes Supervisor::vote() {
  const double minutes = deck_.output.checkpoint_minutes;
  const bool stop = (options_.stop_requested && options_.stop_requested()) || is_out_of_time();
  return {.stop = stop ? 1.0 : 0,
          .save = minutes > 0 && minutes_since(saved_at_) >= minutes ? 1.0 : 0,
          .writing = saver_ && saver_->is_writing() ? 1.0 : 0};
}

bool Supervisor::hear(const Votes& all) {
  interrupted_ = interrupted_ || all.stop > 0;
  save_is_due_ = save_is_due_ || all.save > 0;
  if (saver_ && all.writing == 0) saver_->publish();
  return !interrupted_;
}

/// Up to three steps pass between a vote and the stop. Then the save before may have to end first.
bool Supervisor::is_out_of_time() const {
  if (!deck_.train.max_minutes) return false;
  const double reserve = 3 * step_seconds_ + (saver_ ? 2 * saver_->expected_seconds() : 0);
  return minutes_since(options_.started) + reserve / 60 >= *deck_.train.max_minutes;
}

bool Supervisor::must_stop(Index step) const {
  return interrupted_ || (deck_.train.stop_after && step >= *deck_.train.stop_after);
}

bool Supervisor::wants_pause(Index step) const {
  return must_stop(step) || save_is_due_ || is_multiple(step, deck_.output.checkpoint_every) ||
         is_multiple(step, deck_.output.milestone_every) || is_multiple(step, deck_.train.eval_every);
}

bool Supervisor::pause(const RunState& state) {
  const Index step = state.step();
  // After a bad step the weights may be the cause, and must not push the sound ones out.
  const bool is_due =
      state.bad_steps == 0 && (save_is_due_ || is_multiple(step, deck_.output.checkpoint_every));
  if (is_due || must_stop(step) || is_multiple(step, deck_.output.milestone_every)) save(state);
  evaluate_if_due(state);
  return !must_stop(step);
}

void Supervisor::record(const StepMetrics& metrics) {
  step_seconds_ = metrics.seconds;
  if (journal_) {
    parts_.lock->check();
    journal_->add(metrics);
  }
  progress_.add(metrics);
  if (options_.on_step) options_.on_step(metrics);
}

bool Supervisor::evaluate_if_due(const RunState& state) {
  const Index step = state.step();
  const bool is_due = step == 0 || state.finished || is_multiple(step, deck_.train.eval_every);
  if (parts_.held_out == nullptr || !is_due) return true;
  const auto metrics = interrupted_ ? std::nullopt : evaluate(engine_, *parts_.held_out, *this, log_);
  if (!metrics) return false;
  if (state.finished && !std::isfinite(metrics->loss)) {
    fail("the run has diverged: after its last step, {}, the held-out loss is not finite; lower optimizer.lr",
         step);
  }
  if (journal_) journal_->add(*metrics, step);
  log_(fmt::format("step {:>6}       held-out loss {:.4f} over {} targets", step, metrics->loss,
                   metrics->targets));
  return true;
}

void Supervisor::save(const RunState& state) {
  if (!saver_ || state.step() == saved_step_) return;
  saver_->start(state, is_multiple(state.step(), deck_.output.milestone_every),
                !state.finished && !must_stop(state.step()));
  saved_step_ = state.step();
  saved_at_ = Clock::now();
  save_is_due_ = false;
}

}  // namespace sheaf
