#pragma once

#include "batch/batch.hpp"
#include "engine/image_step.hpp"
#include "engine/ngram_rows.hpp"
#include "parallel/pipeline.hpp"

namespace sheaf {

/// A step's input and result, in host memory that the device can reach. It stays until the step is
/// collected, so the step can be enqueued again.
class StagedStep {
 public:
  explicit StagedStep(const RankState& rank);

  void fill(const Batch& batch, const StepScalars& step_scalars, bool is_training);

  StepScalars* scalars = nullptr;
  StepTotals* totals = nullptr;
  std::int32_t* loads = nullptr;  ///< see `ExpertLoads::report`
  // One microbatch after the other.
  Piece* pieces = nullptr;
  std::int32_t* rows = nullptr;
  std::vector<RowsInUse> rows_in_use;  ///< for each microbatch
  std::optional<StagedImages> images;
  std::optional<StagedNgrams> ngrams;
  bool trains = false;
  ExpertRounds expert_rounds;
  bool redone = false;

 private:
  Index capacity_;  ///< in microbatches
  Device::Block block_;
};

/// Enqueues one step: its microbatches through this rank's pipeline stages, and the update.
class Step final : StageRunner {
 public:
  /// `regions` may be null.
  Step(const RankState& rank, const StagedStep& staged, RegionRunner* regions)
      : rank_(rank),
        mesh_(rank.mesh()),
        device_(mesh_.device()),
        decoder_(rank.model.decoder),
        buffers_(rank.buffers),
        staged_(staged),
        regions_(regions) {}

  void enqueue();

 private:
  Microbatch microbatch(const Pass& pass) const;
  void forward(const Pass& pass) const;
  void backward(const Pass& pass) const;
  void add_losses(const Microbatch& mb) const;
  void all_reduce_sums() const;
  void update() const;

  Matrix input(const Pass& pass) const override {
    return pass.is_backward ? decoder_.gradient(microbatch(pass)) : decoder_.input(microbatch(pass));
  }
  Matrix output(const Pass& pass) const override {
    return pass.is_backward ? decoder_.gradient(microbatch(pass)) : decoder_.output(microbatch(pass));
  }
  void run(const Pass& pass) override { pass.is_backward ? backward(pass) : forward(pass); }

  const RankState& rank_;
  const Mesh& mesh_;
  const Device& device_;
  const Decoder& decoder_;
  const StepBuffers& buffers_;
  const StagedStep& staged_;
  RegionRunner* regions_;
};

}  // namespace sheaf
