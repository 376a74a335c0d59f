#include "kernels/dispatch.hpp"

#include "kernels/launch.hpp"

namespace sheaf {
namespace {

static_assert(chunk_rows == 64, "a chunk's members are the bits of one word");

SHEAF_INLINE int count_bits(std::uint64_t word) { return Kokkos::Experimental::popcount_builtin(word); }

SHEAF_INLINE bool is_used(const TableView& table, Index row) {
  return !table.pieces.data() || table.piece_of_row(row) >= 0;
}

/// A used row's bit in a tally's `members`.
struct MemberBit {
  std::int32_t chunk;
  std::uint64_t bit;

  SHEAF_INLINE MemberBit(const TableView& table, std::int32_t row) {
    const std::int32_t piece = table.pieces.data() ? table.piece_of_row(row) : -1;
    const std::int32_t in_piece = row - (piece < 0 ? 0 : table.pieces(piece).first_row);
    chunk = (piece < 0 ? 0 : table.first_chunk(piece)) + in_piece / chunk_rows;
    bit = std::uint64_t{1} << (in_piece % chunk_rows);
  }
};

struct WindowView {
  View1<std::int32_t> earlier;  ///< absent if all choices have a slot
  Index first;
  Index end;

  /// How many of an expert's first `choices` are in the window.
  SHEAF_INLINE std::int32_t among(Index expert, std::int32_t choices) const {
    if (!earlier.data()) return choices;
    const Index start = earlier(expert);
    return static_cast<std::int32_t>(Kokkos::clamp(start + choices, first, end) -
                                     Kokkos::clamp(start, first, end));
  }
};

}  // namespace

ExpertTally lay_out_tally(Arena& arena, const PieceTable& table, Index experts, Index top_k) {
  const Index chunks = table.chunk_slots() + 1;
  return {experts, top_k, chunks, arena.take<std::uint64_t>(experts * chunks),
          arena.take<std::int32_t>(experts * chunks)};
}

Dispatch lay_out_dispatch(Arena& arena, Index rows, Index experts, Index top_k, Index alignment,
                          Index window) {
  Dispatch dispatch{experts, top_k, alignment,
                    Dispatch::capacity(window > 0 ? window : rows * top_k, 1, experts, alignment)};
  dispatch.first_slot = arena.take<std::int32_t>(experts + 1);
  dispatch.count = arena.take<std::int32_t>(experts);
  dispatch.row_of_slot = arena.take<std::int32_t>(dispatch.slots);
  dispatch.prob = arena.take<float>(dispatch.slots);
  dispatch.slot_of = arena.take<std::int32_t>(rows * top_k);
  return dispatch;
}

void tally_experts(const Device& device, const PieceTable& table, const Choices& choices,
                   const ExpertTally& tally) {
  const TableView rows(table);
  const auto chosen = view_of<const std::int32_t>(choices.expert, table.rows, tally.top_k);
  const auto members = view_of(tally.members, tally.chunks, tally.experts);
  const auto counts = view_of(tally.before, tally.chunks, tally.experts);
  device.fill(tally.members, 0, tally.chunks * tally.experts * Index{sizeof(std::uint64_t)});
  for_values<float>(
      device, "Sheaf::Dispatch::members", table.rows, tally.top_k, KOKKOS_LAMBDA(Index row, Index j) {
        if (!is_used(rows, row) || chosen(row, j) < 0) return;
        const MemberBit member(rows, static_cast<std::int32_t>(row));
        // Setting bits gives the same word in any order.
        Kokkos::atomic_or(&members(Index{member.chunk}, chosen(row, j)), member.bit);
      });
  for_items(
      device, "Sheaf::Dispatch::tally", tally.experts, lanes_for(tally.chunks, 1),
      KOKKOS_LAMBDA(const VectorLoops& loops, Index expert) {
        // The scan is over runs of chunks, within which the loads overlap.
        const Index run = ceil_div(rows_of(members), loops.parts());
        const auto walk = [&](int index, int before, auto visit) {
          const Index end = Kokkos::min((index + 1) * run, rows_of(members));
          SHEAF_UNROLL(8)
          for (Index chunk = index * run; chunk < end; ++chunk) {
            visit(chunk, before);
            before += count_bits(members(chunk, expert));
          }
          return before;
        };
        loops.scan(
            loops.parts(), [&](int index) { return walk(index, 0, [](Index, int) {}); },
            [&](int index, int first) {
              walk(index, first, [&](Index chunk, int before) { counts(chunk, expert) = before; });
            });
      });
}

void build_dispatch(const Device& device, const PieceTable& table, const Choices& choices,
                    const ExpertTally& tally, const Dispatch& dispatch, const SlotWindow& window) {
  const Index experts = dispatch.experts;
  const Index top_k = dispatch.top_k;
  const Index alignment = dispatch.alignment;
  const Index choice_count = table.rows * top_k;
  const TableView rows(table);
  const auto chosen = view_of<const std::int32_t>(choices.expert, choice_count);
  const auto weights = view_of<const float>(choices.prob, choice_count);
  const auto members = view_of<const std::uint64_t>(tally.members, tally.chunks, experts);
  const auto before = view_of<const std::int32_t>(tally.before, tally.chunks, experts);
  const auto first_slot = view_of(dispatch.first_slot, experts + 1);
  const auto count = view_of(dispatch.count, experts);
  const auto row_of_slot = view_of(dispatch.row_of_slot, dispatch.slots);
  const auto slot_weights = view_of(dispatch.prob, dispatch.slots);
  const auto slot_of = view_of(dispatch.slot_of, choice_count);
  const WindowView shown{view_of(window.earlier, experts + 1), window.first, window.first + window.count};
  if (window.earlier != nullptr) {
    for_items(
        device, "Sheaf::Dispatch::window", 1, lanes_for(experts, 1),
        KOKKOS_LAMBDA(const VectorLoops& loops, Index) {
          loops.scan(
              experts + 1,
              [&](int expert) { return expert < experts ? before(rows_of(before) - 1, expert) : 0; },
              [&](int expert, int sum) { shown.earlier(expert) = sum; });
        });
  }
  for_items(
      device, "Sheaf::Dispatch::offsets", 1, lanes_for(experts, 1),
      KOKKOS_LAMBDA(const VectorLoops& loops, Index) {
        const auto total = [&](int expert) {
          return expert < experts ? shown.among(expert, before(rows_of(before) - 1, expert)) : 0;
        };
        loops.scan(
            experts + 1, [&](int expert) { return round_up(total(expert), alignment); },
            [&](int expert, int first) {
              first_slot(expert) = first;
              if (expert < experts) count(expert) = total(expert);
            });
      });
  for_each(
      device, "Sheaf::Dispatch::place", choice_count + experts * alignment, KOKKOS_LAMBDA(Index i) {
        if (i >= choice_count) {
          const Index expert = (i - choice_count) / alignment;
          const Index slot = first_slot(expert) + count(expert) + (i - choice_count) % alignment;
          if (slot >= first_slot(expert + 1)) return;
          row_of_slot(slot) = -1;
          slot_weights(slot) = 0;
          return;
        }
        const auto row = static_cast<std::int32_t>(i / top_k);
        slot_of(i) = -1;
        if (!is_used(rows, row) || chosen(i) < 0) return;
        const Index expert = chosen(i);
        const MemberBit member(rows, row);
        const std::int32_t turn =
            before(member.chunk, expert) + count_bits(members(member.chunk, expert) & (member.bit - 1));
        if (shown.among(expert, turn + 1) == shown.among(expert, turn)) return;
        const std::int32_t slot = first_slot(expert) + shown.among(expert, turn);
        slot_of(i) = slot;
        row_of_slot(slot) = row;
        slot_weights(slot) = weights(i);
      });
}

}  // namespace sheaf
