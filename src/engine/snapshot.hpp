#pragma once

#include "checkpoint/run_folder.hpp"
#include "checkpoint/slices.hpp"
#include "engine/rank_state.hpp"

// Moves the tensors that a run needs to continue between the device and a checkpoint.

namespace sheaf {

/// A weight that a checkpoint has and the run does not use, which its own checkpoints must not lose.
struct CarriedWeight {
  std::string name;
  std::vector<Index> shape;
  std::vector<float> values;
};

/// This rank's share of the encoder and the multi-token layer in `saved`, where the run leaves them out.
std::vector<CarriedWeight> unused_weights(const RankState& rank, const SavedTensors& saved);

/// What this rank owns of the master weights and the optimizer's state, on the host. It leaves out the frozen
/// weights that `model.from` has.
class Snapshot {
 public:
  /// It only counts its bytes, for which the rank's memory need not be allocated.
  Snapshot(const RankState& rank, std::span<const CarriedWeight> carried);

  Index bytes() const { return bytes_; }
  /// Takes them, so that no save waits for that.
  void allocate();

  /// No step may be in flight. A host makes no copy if no step follows, or if it has no room. Then this
  /// returns false, and no step may run until `write` has ended.
  bool take(bool steps_follow);
  /// Touches no device, so any thread may call it.
  std::vector<FileSum> write(const std::filesystem::path& folder) const;

 private:
  /// What this rank owns of a parameter.
  struct Weights {
    const Parameter* parameter;
    Index first;  ///< its place in the bucket's shard
    const void* value;
    const std::int16_t* remainder;
  };

  void gather(Arena& arena, bool copies);

  const RankState& rank_;
  std::span<const CarriedWeight> carried_;
  Index bytes_ = 0;
  Device::Block block_;  ///< null without room
  std::vector<Weights> weights_;
  std::vector<Optimizer::State> state_;
  std::vector<std::int32_t> loads_;
};

/// The optimizer's state after so many `updates`, and the expert loads of the last step.
void restore_optimizer(const RankState& rank, const SavedTensors& tensors, Index updates);

}  // namespace sheaf
