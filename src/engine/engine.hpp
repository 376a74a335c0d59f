#pragma once

#include <array>

#include "engine/graphs.hpp"
#include "engine/redo_policy.hpp"
#include "engine/sizing.hpp"
#include "engine/start.hpp"
#include "engine/step.hpp"

namespace sheaf {

/// Over all ranks.
struct StepResult {
  double loss_sum = 0;
  Index targets = 0;
  double mtp_loss_sum = 0;
  Index mtp_targets = 0;
  double router_loss = 0;
  double gradient_norm = 0;
  bool applied = false;
  bool redone = false;     ///< after the buffers between the experts' ranks overflowed
  bool in_rounds = false;  ///< whether the rows took turns through them
  double seconds = 0;      ///< since the step before ended, or since `restart_clock`
  Votes votes;
  LoadSummary experts;  ///< empty in an evaluation
};

/// Runs steps on the device. The host stays a step ahead, so the device never waits for it: `submit` only
/// enqueues, and `collect` waits for the oldest step in flight. With expert parallelism, `submit` first waits
/// for the step before, so that a redo wastes no other. All ranks make the same calls.
class Engine {
 public:
  /// Allocates the rank's memory, draws or loads the weights, and captures the graphs.
  Engine(const Deck& deck, std::unique_ptr<RankState> rank, const Log& log, const Start& from = {});
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  /// Forward, backward and the update. `listener` is for eager runs.
  void submit(const Batch& batch, double learning_rate, PartListener* listener = nullptr,
              const Votes& votes = {});
  void submit_forward(const Batch& batch, const Votes& votes = {});
  StepResult collect();

  Index in_flight() const { return submitted_ - collected_; }
  /// Whether to `collect` before the next `submit`.
  bool is_full() const { return in_flight() >= (end_of(0).is_timed_by_device() ? depth : 1); }
  /// Leaves the time until now out of the next step's. Nothing may be in flight.
  void restart_clock();

  const Deck& deck() const { return deck_; }
  const RankState& rank() const { return *rank_; }
  BatchLayout batch_layout() const { return {deck_, rank_->mesh(), rank_->shape.microbatch}; }
  const Graphs& graphs() const { return graphs_; }
  /// Of this rank's rows in the last microbatch, on the last stage.
  std::vector<float> token_losses() const;
  /// Of one row of the last microbatch, on one rank.
  std::vector<float> logits(Index row) const;

 private:
  static constexpr Index depth = 2;

  void start(const Batch& batch, StepScalars scalars, bool trains, PartListener* listener);
  void enqueue(Index step, PartListener* listener);
  /// Waits for all steps until `step`, and redoes one that overflowed.
  void settle(Index step);
  void warm_up();
  Marker& end_of(Index step) const { return *ends_.at((step + std::ssize(ends_)) % std::ssize(ends_)); }

  const Deck& deck_;
  std::unique_ptr<RankState> rank_;
  const Device& device_;
  std::array<StagedStep, depth> staged_;
  std::array<std::unique_ptr<Marker>, depth + 1> ends_;
  Graphs graphs_;
  RedoPolicy policy_;
  Index submitted_ = 0;
  Index settled_ = 0;
  Index collected_ = 0;
};

}  // namespace sheaf
