#include "kernels/expert_round.hpp"

#include "kernels/launch.hpp"
#include "kernels/pieces.hpp"

namespace sheaf {

void fill_places(const Device& device, const ExpertRound& round, Index index, double* overflow) {
  const Dispatch dispatch = round.dispatch;
  const Index per_rank = dispatch.experts / round.ranks;
  for_each(
      device, "Sheaf::ExpertRound::clear", round.ranks * round.capacity, KOKKOS_LAMBDA(Index place) {
        round.row_of_place[place] = round.sent.expert[place] = -1;
        round.sent.share[place] = 0;
        if (place > 0 || overflow == nullptr) return;
        for (Index first = 0; first < dispatch.experts; first += per_rank) {
          if (dispatch.first_slot[first + per_rank] - dispatch.first_slot[first] >
              (index + 1) * round.capacity)
            *overflow = 1;
        }
      });
  for_each(
      device, "Sheaf::ExpertRound::fill", round.rows * dispatch.top_k, KOKKOS_LAMBDA(Index choice) {
        round.place_of[choice] = -1;
        const Index slot = dispatch.slot_of[choice];
        if (slot < 0) return;
        const Index expert = round.choices.expert[choice];
        const Index rank = expert / per_rank;
        const Index in_round = slot - dispatch.first_slot[rank * per_rank] - index * round.capacity;
        if (in_round < 0 || in_round >= round.capacity) return;
        const Index place = rank * round.capacity + in_round;
        round.place_of[choice] = static_cast<std::int32_t>(place);
        round.row_of_place[place] = dispatch.row_of_slot[slot];
        round.sent.expert[place] = static_cast<std::int32_t>(expert % per_rank);
        round.sent.share[place] = dispatch.share[slot];
      });
}

void index_arrivals(const Device& device, const std::int32_t* experts, Index capacity,
                    const PieceTable& table) {
  for_each(
      device, "Sheaf::ExpertRound::arrivals", table.slots, KOKKOS_LAMBDA(Index sender) {
        Index filled = 0;
        for (Index high = capacity; filled < high;) {
          const Index middle = (filled + high) / 2;
          experts[sender * capacity + middle] >= 0 ? filled = middle + 1 : high = middle;
        }
        table.pieces[sender] = {0, static_cast<std::int32_t>(sender), 0,
                                static_cast<std::int32_t>(sender * capacity),
                                static_cast<std::int32_t>(filled)};
      });
  index_pieces(device, table);
}

void move_values(const Device& device, Index count, const float* from, const std::int32_t* from_index,
                 float* to, const std::int32_t* to_index) {
  for_each(
      device, "Sheaf::ExpertRound::move_values", count, KOKKOS_LAMBDA(Index i) {
        const Index source = from_index != nullptr ? from_index[i] : i;
        const Index target = to_index != nullptr ? to_index[i] : i;
        if (source >= 0 && target >= 0) to[target] = from[source];
      });
}

}  // namespace sheaf
