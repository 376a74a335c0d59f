#pragma once

#include <array>

#include "train/batch.hpp"
#include "train/graphs.hpp"
#include "train/plan.hpp"

namespace sheaf {

struct StepResult {
  double loss_sum = 0;  ///< over the targets
  double router_loss = 0;
  double gradient_norm = 0;
  bool applied = false;
  double seconds = 0;  ///< since the step before ended, or since `restart_clock`
};

/// Runs steps on the device. The host stays a step ahead, so the device never waits for it: `submit` only
/// enqueues, and `collect` waits for the oldest step in flight.
class Engine {
 public:
  /// Allocates the plan's memory, draws or loads the weights, and captures the graphs.
  Engine(std::unique_ptr<Plan> plan, const Log& log);
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  /// Forward, backward and the update. `listener` is for eager runs.
  void submit(const Batch& batch, double learning_rate, PartListener* listener = nullptr);
  void submit_forward(const Batch& batch);
  StepResult collect();

  Index in_flight() const { return submitted_ - collected_; }
  /// Whether `collect` has to come before the next `submit`. A host has done its work when that returns.
  bool is_full() const { return in_flight() >= (Device::is_host() ? 1 : depth); }
  /// Leaves the time until now out of the next step's. Nothing may be in flight.
  void restart_clock();

  const Plan& plan() const { return *plan_; }
  const Graphs& graphs() const { return graphs_; }
  /// Of the last pass.
  std::vector<float> token_losses() const;

 private:
  static constexpr Index depth = 2;

  /// Host memory that the device reads a step's input from and writes its totals to.
  struct Slot {
    StepScalars* scalars = nullptr;
    StepTotals* totals = nullptr;
    Piece* pieces = nullptr;
    std::int32_t* rows = nullptr;
  };

  void lay_out_slots(Arena& arena);
  void begin_step(const StepScalars& scalars);
  Pass load_pass(const PassData& data, Index index);
  void run_pass(const Pass& pass, bool backward) const;
  void update(PartListener* listener) const;
  void enqueue_step(const Batch& batch, const StepScalars& scalars, PartListener* listener);
  void end_step();
  Marker& end_of(Index step) const { return *ends_.at((step + std::ssize(ends_)) % std::ssize(ends_)); }

  std::unique_ptr<Plan> plan_;
  const Device& device_;
  StepBuffers buffers_;
  Device::Block staging_;
  std::array<Slot, depth> slots_;
  std::array<std::unique_ptr<Marker>, depth + 1> ends_;
  Graphs graphs_;
  Index submitted_ = 0;
  Index collected_ = 0;
};

}  // namespace sheaf
