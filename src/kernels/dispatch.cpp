#include "kernels/dispatch.hpp"

#include "kernels/launch.hpp"

namespace sheaf {
namespace {

static_assert(chunk_rows == 64, "a chunk's members are the bits of one word");

SHEAF_INLINE int count_bits(std::uint64_t word) { return Kokkos::Experimental::popcount_builtin(word); }

}  // namespace

ExpertTally lay_out_tally(Arena& arena, const PieceTable& table, Index experts, Index top_k) {
  const Index chunks = table.chunk_slots() + 1;
  return {experts, top_k, chunks, arena.take<std::uint64_t>(experts * chunks),
          arena.take<std::int32_t>(experts * chunks)};
}

Dispatch lay_out_dispatch(Arena& arena, Index rows, Index experts, Index top_k, Index alignment) {
  Dispatch dispatch{experts, top_k, alignment, Dispatch::capacity(rows, top_k, experts, alignment)};
  dispatch.first_slot = arena.take<std::int32_t>(experts + 1);
  dispatch.count = arena.take<std::int32_t>(experts);
  dispatch.row_of_slot = arena.take<std::int32_t>(dispatch.slots);
  dispatch.share = arena.take<float>(dispatch.slots);
  dispatch.slot_of = arena.take<std::int32_t>(rows * top_k);
  return dispatch;
}

void tally_experts(const Device& device, const PieceTable& table, const Choices& choices,
                   const ExpertTally& tally) {
  const int top_k = static_cast<int>(tally.top_k);
  for_values<float>(
      device, "Sheaf::Dispatch::members", tally.chunks, tally.experts,
      KOKKOS_LAMBDA(Index slot, Index expert) {
        const Chunk chunk = slot < table.chunk_slots() ? table.chunks[slot] : Chunk{};
        std::uint64_t members = 0;
        for (int j = 0; j < top_k; ++j) {
          const std::int32_t* chosen = choices.expert + Index{chunk.first_row} * top_k + j;
          SHEAF_UNROLL(16)
          for (int i = 0; i < chunk.length; ++i)
            members |= std::uint64_t{chosen[Index{i} * top_k] == expert} << i;
        }
        tally.members[tally.at(expert, slot)] = members;
      });
  for_items(
      device, "Sheaf::Dispatch::tally", tally.experts, lanes_for(tally.chunks, 1),
      KOKKOS_LAMBDA(const Lanes& lanes, Index expert) {
        lanes.scan(
            static_cast<int>(tally.chunks),
            [&](int chunk) { return count_bits(tally.members[tally.at(expert, chunk)]); },
            [&](int chunk, int before) { tally.before[tally.at(expert, chunk)] = before; });
      });
}

void build_dispatch(const Device& device, const PieceTable& table, const Choices& choices,
                    const ExpertTally& tally, const Dispatch& dispatch) {
  for_items(
      device, "Sheaf::Dispatch::offsets", 1, lanes_for(dispatch.experts, 1),
      KOKKOS_LAMBDA(const Lanes& lanes, Index) {
        const auto count = [&](int expert) {
          return expert < dispatch.experts ? tally.before[tally.at(expert, tally.chunks - 1)] : 0;
        };
        lanes.scan(
            static_cast<int>(dispatch.experts) + 1,
            [&](int expert) { return static_cast<int>(round_up(count(expert), dispatch.alignment)); },
            [&](int expert, int before) {
              dispatch.first_slot[expert] = before;
              if (expert < dispatch.experts) dispatch.count[expert] = count(expert);
            });
      });
  const Index choice_count = table.rows * dispatch.top_k;
  for_each(
      device, "Sheaf::Dispatch::place", choice_count + dispatch.experts * dispatch.alignment,
      KOKKOS_LAMBDA(Index i) {
        if (i >= choice_count) {
          const Index expert = (i - choice_count) / dispatch.alignment;
          const Index slot =
              dispatch.first_slot[expert] + dispatch.count[expert] + (i - choice_count) % dispatch.alignment;
          if (slot >= dispatch.first_slot[expert + 1]) return;
          dispatch.row_of_slot[slot] = -1;
          dispatch.share[slot] = 0;
          return;
        }
        const auto row = static_cast<std::int32_t>(i / dispatch.top_k);
        const std::int32_t piece = table.piece_of_row[row];
        if (piece < 0) {
          dispatch.slot_of[i] = -1;
          return;
        }
        const std::int32_t expert = choices.expert[i];
        const std::int32_t in_piece = row - table.pieces[piece].first_row;
        const Index at = tally.at(expert, table.first_chunk[piece] + in_piece / chunk_rows);
        const std::uint64_t earlier = (std::uint64_t{1} << (in_piece % chunk_rows)) - 1;
        const std::int32_t slot =
            dispatch.first_slot[expert] + tally.before[at] + count_bits(tally.members[at] & earlier);
        dispatch.slot_of[i] = slot;
        dispatch.row_of_slot[slot] = row;
        dispatch.share[slot] = choices.share[i];
      });
}

}  // namespace sheaf
