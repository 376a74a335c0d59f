#pragma once

#include "train/journal.hpp"
#include "train/loop.hpp"
#include "train/run.hpp"
#include "train/saver.hpp"

namespace sheaf {

/// Takes a run through its steps, and decides when it evaluates, saves and stops.
///
/// Signals and clocks differ from rank to rank. So a rank only votes, the votes travel with the step's own
/// sums, and all ranks act on them after the same step.
class Supervisor final : public LoopControl {
 public:
  /// What a run has besides its engine. `lock` is rank 0's if the run has a folder.
  struct Parts {
    const Corpus& corpus;
    const Corpus* held_out = nullptr;
    FolderLock* lock = nullptr;
    RunOrigin origin;
    std::vector<CarriedWeight> carried;
    RunState start;
    bool start_is_evaluated = false;
  };

  Supervisor(Engine& engine, const Parts& parts, const RunOptions& options, const Log& log);

  /// Returns once the last checkpoint is complete.
  RunStatus run();

 private:
  using Clock = std::chrono::steady_clock;

  Votes vote() override;
  bool hear(const Votes& all) override;
  bool wants_pause(Index step) const override;
  bool pause(const RunState& state) override;

  void record(const StepMetrics& metrics);
  /// False if it was interrupted. The run then catches up on it when it continues.
  bool evaluate_if_due(const RunState& state);
  void save(const RunState& state);
  bool is_out_of_time() const;
  bool must_stop(Index step) const;

  Engine& engine_;
  const Deck& deck_;
  const Parts& parts_;
  const RunOptions& options_;
  const Log& log_;
  ProgressLines progress_;
  std::optional<Journal> journal_;
  std::optional<Saver> saver_;

  Index saved_step_;
  Clock::time_point saved_at_ = Clock::now();
  double step_seconds_ = 0;  ///< of the last step
  // As the ranks have voted.
  bool interrupted_ = false;
  bool save_is_due_ = false;
};

}  // namespace sheaf
