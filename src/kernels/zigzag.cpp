#include "kernels/zigzag.hpp"

#include "kernels/launch.hpp"
#include "kernels/pieces.hpp"

namespace sheaf {
namespace {

SHEAF_INLINE int padded_length(const Zigzag& zigzag, Index slot) {
  return static_cast<int>(round_up(zigzag.whole.pieces[slot].length, zigzag.alignment));
}

template <class Stop>
SHEAF_INLINE Cut find_cut(const Zigzag& zigzag, Index slot, Stop stop) {
  const CutDocument document{zigzag.ranks, padded_length(zigzag, slot), zigzag.padded_before[slot],
                             zigzag.odd_before[slot]};
  return document.find(stop);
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
