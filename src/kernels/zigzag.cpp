#include "kernels/zigzag.hpp"

#include "kernels/launch.hpp"
#include "kernels/pieces.hpp"

namespace sheaf {
namespace {

SHEAF_INLINE int padded_length(const Zigzag& zigzag, Index slot) {
  return static_cast<int>(round_up(zigzag.whole.pieces[slot].length, zigzag.alignment));
}

/// One chunk of a document, and where its rank keeps it.
struct Cut {
  int rank = 0;
  int offset = 0;  ///< in the document
  int size = 0;    ///< with padding
  int first_row = 0;
};

/// Walks a document's chunks in order, and returns the first for which `stop` holds.
template <class Stop>
SHEAF_INLINE Cut find_cut(const Zigzag& zigzag, Index slot, Stop stop) {
  const int ranks = zigzag.ranks;
  const int padded = padded_length(zigzag, slot);
  const int even = padded / (2 * ranks);
  const int odd_before = zigzag.odd_before[slot];
  const int odd_after = odd_before + padded % (2 * ranks);
  Cut cut;
  for (int chunk = 0; chunk < 2 * ranks; ++chunk) {
    const bool second = chunk >= ranks;
    const int rank = second ? 2 * ranks - 1 - chunk : chunk;
    const auto dealt = [&](int odd) { return (odd + ranks - 1 - rank) / ranks; };
    const int extra = dealt(odd_after) - dealt(odd_before);
    const int first_size = even + (extra > 0 ? 1 : 0);
    const int start = (zigzag.padded_before[slot] - odd_before) / ranks + dealt(odd_before);
    cut = {rank, cut.offset + cut.size, second ? 2 * even + extra - first_size : first_size,
           start + (second ? first_size : 0)};
    if (stop(chunk, cut)) break;
  }
  return cut;
}

}  // namespace

Zigzag lay_out_zigzag(Arena& arena, const PieceTable& whole, Index own_rows, Index rank, Index ranks,
                      Index alignment) {
  Zigzag zigzag{whole, whole, static_cast<std::int32_t>(rank), static_cast<std::int32_t>(ranks),
                static_cast<std::int32_t>(alignment)};
  if (ranks == 1) return zigzag;
  zigzag.own = lay_out_table(arena, 2 * whole.slots, own_rows, whole.longest);
  zigzag.home = arena.take<std::int32_t>(whole.rows);
  zigzag.origin = arena.take<std::int32_t>(ranks * own_rows);
  zigzag.padded_before = arena.take<std::int32_t>(whole.slots);
  zigzag.odd_before = arena.take<std::int32_t>(whole.slots);
  return zigzag;
}

void cut_zigzag(const Device& device, const Zigzag& zigzag) {
  index_pieces(device, zigzag.whole);
  if (zigzag.ranks == 1) return;
  const int slots = static_cast<int>(zigzag.whole.slots);
  for_items(
      device, "Sheaf::Zigzag::deal", 2, lanes_for(slots, 1), KOKKOS_LAMBDA(const Lanes& lanes, Index odd) {
        lanes.scan(
            slots,
            [&](int slot) {
              return odd != 0 ? padded_length(zigzag, slot) % (2 * zigzag.ranks)
                              : padded_length(zigzag, slot);
            },
            [&](int slot, int before) {
              (odd != 0 ? zigzag.odd_before : zigzag.padded_before)[slot] = before;
            });
      });
  for_each(
      device, "Sheaf::Zigzag::pieces", zigzag.own.slots, KOKKOS_LAMBDA(Index own_slot) {
        const Index slot = own_slot / 2;
        const int wanted = own_slot % 2 == 0 ? zigzag.rank : 2 * zigzag.ranks - 1 - zigzag.rank;
        const Cut cut = find_cut(zigzag, slot, [&](int chunk, const Cut&) { return chunk == wanted; });
        const Piece document = zigzag.whole.pieces[slot];
        const int real = Kokkos::clamp(document.length - cut.offset, 0, cut.size);
        zigzag.own.pieces[own_slot] = {document.pack, static_cast<std::int32_t>(slot),
                                       real > 0 ? cut.offset : 0, cut.first_row, real};
      });
  index_pieces(device, zigzag.own);

  device.fill(zigzag.origin, 0xff, zigzag.ranks * zigzag.own.rows * Index{sizeof(std::int32_t)});
  for_each(
      device, "Sheaf::Zigzag::map_rows", zigzag.whole.rows, KOKKOS_LAMBDA(Index row) {
        const int position = zigzag.whole.position[row];
        zigzag.home[row] = -1;
        if (position < 0) return;
        const Cut cut = find_cut(zigzag, zigzag.whole.piece_of_row[row],
                                 [&](int, const Cut& c) { return position < c.offset + c.size; });
        const auto home =
            static_cast<std::int32_t>(cut.rank * zigzag.own.rows + cut.first_row + position - cut.offset);
        zigzag.home[row] = home;
        zigzag.origin[home] = static_cast<std::int32_t>(row);
      });
}

void gather_integers(const Device& device, const std::int32_t* from, const std::int32_t* map, Index count,
                     std::int32_t missing, std::int32_t* to) {
  for_each(
      device, "Sheaf::Zigzag::gather", count,
      KOKKOS_LAMBDA(Index i) { to[i] = map[i] < 0 ? missing : from[map[i]]; });
}

}  // namespace sheaf
