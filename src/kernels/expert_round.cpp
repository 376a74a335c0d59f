#include "kernels/expert_round.hpp"

#include "kernels/launch.hpp"

namespace sheaf {
namespace {

/// The rank of each choice of the rows in use.
struct RanksView {
  View2<const std::int32_t> chosen;
  View1<const std::int32_t> piece_of_row;
  std::int32_t per_rank;

  explicit RanksView(const ExpertRound& round)
      : chosen(view_of<const std::int32_t>(round.choices.expert, round.rows, round.top_k)),
        piece_of_row(view_of(round.piece_of_row, round.rows)),
        per_rank(static_cast<std::int32_t>(round.experts_per_rank)) {}

  SHEAF_INLINE bool uses(Index row) const { return row >= 0 && piece_of_row(row) >= 0; }
  SHEAF_INLINE std::int32_t rank(Index row, Index j) const { return chosen(row, j) / per_rank; }

  /// The row's first choice with the same rank as choice `j`.
  SHEAF_INLINE Index leader(Index row, Index j) const {
    Index first = 0;
    while (rank(row, first) != rank(row, j)) ++first;
    return first;
  }
};

}  // namespace

void fill_places(const Device& device, const ExpertRound& round, Index index, Index rounds,
                 Overflow* overflow) {
  const Index top_k = round.top_k;
  const Index capacity = round.capacity;
  const bool is_packed = round.is_packed();
  const RanksView rows(round);
  const DispatchView by_rank(round.by_rank, round.rows);
  const auto weights = view_of<const float>(round.choices.prob, round.rows, top_k);
  const auto place_of = view_of(round.place_of, round.rows, top_k);
  const auto row_of_place = view_of(round.row_of_place, round.places());
  const auto sent_expert = view_of(round.sent.expert, round.places(), top_k);
  const auto sent_weight = view_of(round.sent.prob, round.places(), top_k);
  const auto flags = view_of(overflow);
  if (is_packed) {
    // The sort by expert also sorts by rank. `place_of` lends its memory to the ranks.
    for_values<float>(
        device, "Sheaf::ExpertRound::ranks", round.rows, top_k, KOKKOS_LAMBDA(Index row, Index j) {
          place_of(row, j) = rows.uses(row) && rows.leader(row, j) == j ? rows.rank(row, j) : -1;
        });
    const Choices ranks{round.place_of, round.choices.prob};
    tally_experts(device, plain_rows(round.rows), ranks, round.tally);
    build_dispatch(device, plain_rows(round.rows), ranks, round.tally, round.by_rank);
  }
  for_values<float>(
      device, "Sheaf::ExpertRound::place", round.rows, top_k, KOKKOS_LAMBDA(Index row, Index j) {
        place_of(row, j) = -1;
        if (!rows.uses(row) || rows.leader(row, j) != j) return;
        const Index rank = rows.rank(row, j);
        const Index turn =
            is_packed ? by_rank.slot_of(row, j) - by_rank.first_slot(rank) - index * capacity : row;
        if (turn >= 0 && turn < capacity)
          place_of(row, j) = static_cast<std::int32_t>(rank * capacity + turn);
      });
  for_values<float>(
      device, "Sheaf::ExpertRound::fill", round.places(), top_k, KOKKOS_LAMBDA(Index place, Index j) {
        const Index rank = place / capacity;
        Index row = place % capacity;
        if (is_packed) {
          const Index turn = row + index * capacity;
          row = turn < by_rank.count(rank) ? by_rank.row_of_slot(by_rank.first_slot(rank) + turn) : -1;
          if (j == 0) row_of_place(place) = static_cast<std::int32_t>(row);
        }
        const bool goes = rows.uses(row) && rows.rank(row, j) == rank;
        sent_expert(place, j) = goes ? rows.chosen(row, j) % rows.per_rank : -1;
        sent_weight(place, j) = goes ? weights(row, j) : 0;
        if (!is_packed || place + j > 0) return;
        for (Index peer = 0; peer < rows_of(by_rank.count); ++peer) {
          if (by_rank.count(peer) > capacity) flags().crowded = 1;
          if (by_rank.count(peer) > rounds * capacity) flags().unsent = flags().lost = 1;
        }
      });
}

void claim_slots(const Device& device, const Dispatch& dispatch, const SlotWindow& window,
                 const SlotClaim& claim, const ExpertRounds& rounds, Overflow* overflow) {
  const Index experts = dispatch.experts;
  const Index per_window = window.count;
  const Index windows = rounds.slots;
  const bool recomputes = rounds.recomputes();
  const Index pool_slots = claim.pool_slots;
  const bool opens_pool = claim.opens_pool;
  const auto first_slot = view_of<const std::int32_t>(dispatch.first_slot, experts + 1);
  const auto earlier = view_of<const std::int32_t>(window.earlier, experts + 1);
  const auto used = view_of(claim.used);
  const auto first = view_of(claim.first);
  const auto flags = view_of(overflow);
  for_each(
      device, "Sheaf::ExpertRound::claim", 1, KOKKOS_LAMBDA(Index) {
        const std::int32_t start = opens_pool ? 0 : used();
        const bool fits = Index{start} + first_slot(experts) <= pool_slots;
        used() = fits ? start + first_slot(experts) : start;
        first() = fits && !recomputes ? start : 0;
        if (!fits || earlier(experts) > per_window) flags().crowded = 1;
        if ((!fits && !recomputes) || ceil_div(earlier(experts), per_window) > windows) flags().lost = 1;
      });
}

void weights_from_slots(const Device& device, const Dispatch& dispatch, Index places, const float* by_slot,
                        float* by_choice, bool keep) {
  const auto slot_of = DispatchView(dispatch, places).slot_of;
  const auto from = view_of(by_slot, dispatch.slots);
  const auto to = view_of(by_choice, places, dispatch.top_k);
  for_values<float>(
      device, "Sheaf::ExpertRound::weights_from_slots", places, dispatch.top_k,
      KOKKOS_LAMBDA(Index place, Index j) {
        const Index slot = slot_of(place, j);
        if (slot >= 0 || !keep) to(place, j) = slot >= 0 ? from(slot) : 0;
      });
}

void weights_from_places(const Device& device, const ExpertRound& round, const float* returned,
                         float* by_choice, bool keep) {
  const RanksView rows(round);
  const auto place_of = view_of<const std::int32_t>(round.place_of, round.rows, round.top_k);
  const auto from = view_of(returned, round.places(), round.top_k);
  const auto to = view_of(by_choice, round.rows, round.top_k);
  for_values<float>(
      device, "Sheaf::ExpertRound::weights_from_places", round.rows, round.top_k,
      KOKKOS_LAMBDA(Index row, Index j) {
        const Index place = rows.uses(row) ? place_of(row, rows.leader(row, j)) : -1;
        if (place >= 0 || !keep) to(row, j) = place >= 0 ? from(place, j) : 0;
      });
}

}  // namespace sheaf
