#pragma once

#include "kernels/dispatch.hpp"
#include "kernels/step_state.hpp"

namespace sheaf {

/// Some of a rank's rows on their way to their experts. A row goes to a rank once, however many of its
/// experts live there. A place is a row of the messages, which have `capacity` of them for each rank.
struct ExpertRound {
  Choices choices;                             ///< over all experts
  const std::int32_t* piece_of_row = nullptr;  ///< as in a `PieceTable`
  Index rows = 0;
  Index top_k = 0;
  Index ranks = 0;
  Index experts_per_rank = 0;
  Index capacity = 0;
  /// If present, they pack the rows that a rank needs, `capacity` in a round. Otherwise every row has its own
  /// place for every rank, so the rows can be sent as they lie.
  ExpertTally tally;
  Dispatch by_rank;

  // Written by `fill_places`.
  std::int32_t* row_of_place = nullptr;  ///< [places], if packed; -1 for an empty one
  Choices sent;  ///< [places, top_k]: experts are numbered within their rank, and -1 for another rank's
  std::int32_t* place_of = nullptr;  ///< [rows, top_k], at a row's first choice of each rank; otherwise -1

  Index places() const { return ranks * capacity; }
  bool is_packed() const { return by_rank.slot_of != nullptr; }
};

/// For round `index` of `rounds`.
void fill_places(const Device& device, const ExpertRound& round, Index index, Index rounds,
                 Overflow* overflow);

/// Where the slots of a dispatch are saved, in a pool that calls fill in their order. Pointers are to single
/// values on the device.
struct SlotClaim {
  Index pool_slots = 0;
  std::int32_t* used = nullptr;  ///< of the pool
  bool opens_pool = false;
  std::int32_t* first = nullptr;  ///< the result
};

/// After `build_dispatch` with the first of `rounds.slots` windows. A step that recomputes its slots, or that
/// has overflowed, gets the start of the pool.
void claim_slots(const Device& device, const Dispatch& dispatch, const SlotWindow& window,
                 const SlotClaim& claim, const ExpertRounds& rounds, Overflow* overflow);

// Both move the routing weights' gradients, and write zeros for the other choices unless they `keep` them.

/// At the receiver: from the slots of `dispatch` to `by_choice`, [places, top_k].
void weights_from_slots(const Device& device, const Dispatch& dispatch, Index places, const float* by_slot,
                        float* by_choice, bool keep);
/// At the sender: from `returned`, [places, top_k], to `by_choice`, [rows, top_k].
void weights_from_places(const Device& device, const ExpertRound& round, const float* returned,
                         float* by_choice, bool keep);

}  // namespace sheaf
