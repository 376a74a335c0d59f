#pragma once

#include "kernels/expert_round.hpp"
#include "parallel/expert_capacity.hpp"

namespace sheaf {

/// Expert parallelism (Lepikhin et al., arXiv:2006.16668): one all-to-all dispatches each row to its experts'
/// ranks, and another brings each rank's sum back to be combined. While the experts work on one wave of rows,
/// the next arrives and the last returns.
///
/// A call flags an overflow if its rounds were too few, and the step is then redone, so no row is dropped.
/// Rounds that were not needed add only zeros. So the results do not depend on the rounds, if those suffice.
class ExpertExchange {
 public:
  struct Call {
    PieceTable table;
    Choices choices;
    ExpertsArgs routed;  ///< this rank's rows, and its experts' weights
    ExpertRounds rounds;
    Overflow* overflow = nullptr;  ///< on the device
  };

  /// `experts` was made for `capacity.arrivals`. This layer joins `shared` while that is not bound, and comes
  /// after `earlier_layers` in it. Without `shared`, it keeps its slots in `saved`.
  ExpertExchange(const Mesh& mesh, const ExpertCapacity& capacity, Experts& experts, const Call& call,
                 Arena& saved, Arena& scratch, SharedSlots* shared, Index earlier_layers);

  /// Before `forward`: finds the rows' places.
  void permute() const;
  /// Adds to `out`, after `meanwhile` has run beside the first messages. Without `out`, it only saves what
  /// `backward` needs.
  void forward(const Matrix& out, const std::function<void()>& meanwhile) const;
  /// `grads.prob` is by choice, [rows, top_k]. If there is a `meanwhile`, it writes `grads.x`, and this adds
  /// to it.
  void backward(const ExpertsGrads& grads, const std::function<void()>& meanwhile) const;

 private:
  struct Wave {
    Index first_row = 0;
    ExpertRound round;
    Choices arrived;
    ExpertsArgs local;  ///< `out` also takes its gradient
    SlotClaim claim;
    // Scratch, with a row for each place.
    Matrix buffer;  ///< of the sender: what it packs, and then what returns
    Matrix d_x;
    float* d_weights = nullptr;
    float* returned_d_weights = nullptr;

    Matrix of(const Matrix& all) const { return all.row_range(first_row, round.rows); }
  };

  class Messages;

  /// The messages that take a wave's rows of `from` to `to`.
  Messages outward(const Wave& wave, const Matrix& from, const Matrix& to) const;
  Event dispatch(const Wave& wave) const;
  void place(const Wave& wave, Index round) const;
  /// Sorts one window of the arrived choices.
  SlotWindow sort(const Wave& wave, Index window) const;
  Event run_forward(const Wave& wave, Event arrival, bool claims, bool returns) const;
  Event run_backward(const Wave& wave, Event arrival, const ExpertsGrads& grads) const;
  void combine(const Wave& wave, const Matrix& out, bool add) const;

  const Mesh& mesh_;
  const Device& device_;
  const ExpertCapacity& capacity_;
  Experts& experts_;
  Call call_;
  Index message_rounds_;
  Index slot_rounds_;
  std::vector<Wave> waves_;
  // Scratch that the waves use in turn.
  ExpertTally tally_;
  std::int32_t* earlier_choices_;
  float* d_weights_by_slot_;
};

}  // namespace sheaf
