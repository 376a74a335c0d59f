#include "kernels/dispatch.hpp"

#include "kernels/launch.hpp"

namespace sheaf {
namespace {

static_assert(chunk_rows == 64, "a chunk's members are the bits of one word");

SHEAF_INLINE int count_bits(std::uint64_t word) { return Kokkos::Experimental::popcount_builtin(word); }

/// Where a row in use stands in a tally.
struct Seat {
  std::int32_t chunk;
  std::uint64_t bit;

  SHEAF_INLINE Seat(const PieceTable& table, std::int32_t row) {
    const std::int32_t piece = table.piece_of_row[row];
    const std::int32_t in_piece = row - table.pieces[piece].first_row;
    chunk = table.first_chunk[piece] + in_piece / chunk_rows;
    bit = std::uint64_t{1} << (in_piece % chunk_rows);
  }
};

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
  device.fill(tally.members, 0, tally.chunks * tally.experts * Index{sizeof(std::uint64_t)});
  for_values<float>(
      device, "Sheaf::Dispatch::members", table.rows, tally.top_k, KOKKOS_LAMBDA(Index row, Index j) {
        if (table.piece_of_row[row] < 0) return;
        const Seat seat(table, static_cast<std::int32_t>(row));
        // Setting bits gives the same word in any order.
        Kokkos::atomic_or(&tally.members[tally.at(choices.expert[row * tally.top_k + j], seat.chunk)],
                          seat.bit);
      });
  for_items(
      device, "Sheaf::Dispatch::tally", tally.experts, lanes_for(tally.chunks, 1),
      KOKKOS_LAMBDA(const Lanes& lanes, Index expert) {
        // Each lane takes a run of chunks, whose loads overlap.
        const Index run = ceil_div(tally.chunks, lanes.count());
        const auto walk = [&](int index, int before, auto visit) {
          const Index end = Kokkos::min((index + 1) * run, tally.chunks);
          SHEAF_UNROLL(8)
          for (Index chunk = index * run; chunk < end; ++chunk) {
            visit(tally.at(expert, chunk), before);
            before += count_bits(tally.members[tally.at(expert, chunk)]);
          }
          return before;
        };
        lanes.scan(
            lanes.count(), [&](int index) { return walk(index, 0, [](Index, int) {}); },
            [&](int index, int first) {
              walk(index, first, [&](Index at, int before) { tally.before[at] = before; });
            });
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
        if (table.piece_of_row[row] < 0) {
          dispatch.slot_of[i] = -1;
          return;
        }
        const std::int32_t expert = choices.expert[i];
        const Seat seat(table, row);
        const Index at = tally.at(expert, seat.chunk);
        const std::int32_t slot =
            dispatch.first_slot[expert] + tally.before[at] + count_bits(tally.members[at] & (seat.bit - 1));
        dispatch.slot_of[i] = slot;
        dispatch.row_of_slot[slot] = row;
        dispatch.share[slot] = choices.share[i];
      });
}

}  // namespace sheaf
