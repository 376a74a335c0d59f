#pragma once

#include "parallel/pipeline.hpp"
#include "train/batch.hpp"
#include "train/image_step.hpp"

namespace sheaf {

/// A step's input and result, in host memory that the device can reach. It stays until the step is
/// collected, so the step can be enqueued again.
class StagedStep {
 public:
  explicit StagedStep(const Plan& plan);

  void fill(const Batch& batch, const StepScalars& step_scalars, bool is_training);

  StepScalars* scalars = nullptr;
  StepTotals* totals = nullptr;
  std::int32_t* loads = nullptr;  ///< as `ExpertLoads`, of all stages
  // One pass after the other.
  Piece* pieces = nullptr;
  std::int32_t* rows = nullptr;
  std::vector<Index> rows_in_use;  ///< for each pass
  std::optional<StagedImages> images;
  bool trains = false;

 private:
  Index max_passes_;
  Device::Block block_;
};

/// Enqueues one step: its passes through this pipeline stage, and the update.
class Step final : Stage {
 public:
  /// A redo takes all rounds between the experts' ranks. `regions` and `listener` may be null.
  Step(const Plan& plan, const StepBuffers& buffers, const StagedStep& staged, RegionRunner* regions,
       PartListener* listener)
      : plan_(plan),
        device_(plan.mesh.device()),
        buffers_(buffers),
        staged_(staged),
        regions_(regions),
        listener_(listener) {}

  void enqueue();

 private:
  Pass pass_at(Index index) const;
  void add_losses(const Pass& pass) const;
  void sum_over_ranks() const;
  void update() const;
  void report_loads() const;
  /// Counts the time since the last part as spent on other ranks, if there are any.
  void mark_exchange() const;

  Matrix input(Index pass) const override { return plan_.decoder.input(pass_at(pass)); }
  Matrix output(Index pass) const override { return plan_.decoder.output(pass_at(pass)); }
  Matrix gradient(Index pass) const override { return plan_.decoder.gradient(pass_at(pass)); }
  void forward(Index index) override;
  void backward(Index index) override;

  const Plan& plan_;
  const Device& device_;
  const StepBuffers& buffers_;
  const StagedStep& staged_;
  RegionRunner* regions_;
  PartListener* listener_;
};

}  // namespace sheaf
