#include "core/e4m3.hpp"
#include "kernels/launch.hpp"
#include "kernels/mx/codes.hpp"

namespace sheaf::mx {
namespace {

constexpr std::uint32_t nan_scale = 255;

struct alignas(16) BlockBits {
  std::uint32_t word[block / 4];
};

struct CodesView {
  Codes codes;
  View2<std::uint8_t> data;
  View1<std::uint8_t> scales;

  explicit CodesView(const Codes& of)
      : codes(of),
        data(view_of(of.data, round_up(of.rows, tile), of.cols)),
        scales(view_of(of.scales, of.size() / block)) {}

  SHEAF_INLINE void write(Index row, Index col, const float (&values)[block]) const {
    std::uint32_t peak = 0;  // as bits, which rank infinity and NaN above all numbers
    for (const float value : values) peak = Kokkos::max(peak, bits_as<std::uint32_t>(value) & 0x7fffffffU);
    // 448 is 1.75 × 2^8, and the sum carries into the exponent for any larger fraction.
    const std::uint32_t scale =
        peak < 0x7f800000U ? Kokkos::max((peak + 0x1fffffU) >> 23, 8U) - 8 : nan_scale;
    const float inverse = scale == nan_scale ? NAN : bits_as<float>((254 - scale) << 23);
    const auto pair = [&](int i) { return e4m3_pair_bits(values[i] * inverse, values[i + 1] * inverse); };
    BlockBits bits;
    SHEAF_UNROLL(8)
    for (int i = 0; i < block / 4; ++i) bits.word[i] = pair(4 * i) | pair(4 * i + 2) << 16;
    *reinterpret_cast<BlockBits*>(address(block, data, row, col)) = bits;
    scales(codes.scale_index(row, col)) = static_cast<std::uint8_t>(scale);
  }
};

/// An item is one block of a tile in each copy, so that the second read of the tile finds it in the cache.
template <class V>
void cast_as(const Device& device, const Source& from, const Copies& to) {
  const Index rows = from.map == nullptr ? from.values.rows : to.plain ? to.plain.rows : to.transposed.cols;
  const auto values = view_of<const Bf16>(from.values);
  const auto map = view_of(from.map, rows);
  const auto end = view_of(from.end);
  const CodesView plain(to.plain);
  const CodesView transposed(to.transposed);
  const Index down = to.transposed ? to.transposed.cols / tile : ceil_div(rows, tile);
  for_values<float>(
      device, "Sheaf::Mx::cast", down, ceil_div(from.values.cols, tile) * tile_blocks,
      KOKKOS_LAMBDA(Index band, Index item) {
        const Index top = band * tile;
        if (end.data() && top >= end()) return;
        const Index left = item / tile_blocks * tile;
        const int own = static_cast<int>(item % tile_blocks);
        const auto source = [&](Index row) { return row >= rows ? -1 : map.data() ? map(row) : row; };
        float taken[block];
        if (plain.codes && top < plain.codes.rows) {
          const Index row = top + own / (tile / block);
          const Index col = left + Index{own % (tile / block)} * block;
          const Index at = source(row);
          SHEAF_UNROLL(32)
          for (int i = 0; i < block; i += width_of<V>) {
            const V some = at >= 0 && col + i < cols_of(values) ? load<V>(values, at, col + i) : V{};
            memcpy(taken + i, &some, sizeof some);
          }
          plain.write(row, col, taken);
        }
        if (transposed.codes) {
          const Index row = top + Index{own / tile} * block;
          const Index col = left + own % tile;
          SHEAF_UNROLL(32)
          for (int i = 0; i < block; ++i) {
            const Index at = source(row + i);
            taken[i] = at >= 0 && col < cols_of(values) ? load<float>(values, at, col) : 0.0F;
          }
          transposed.write(col, row, taken);
        }
      });
}

}  // namespace

void cast(const Device& device, const Source& from, const Copies& to) {
  holds_packets({from.values}) ? cast_as<Packet>(device, from, to) : cast_as<float>(device, from, to);
}

void widen(const Device& device, const Codes& from, const Matrix& to) {
  const CodesView codes(from);
  const auto out = view_of<Bf16>(to);
  for_values<Packet>(
      device, "Sheaf::Mx::widen", to.rows, to.cols, KOKKOS_LAMBDA(Index row, Index col) {
        const std::uint32_t scale = codes.scales(codes.codes.scale_index(row, col));
        const float factor = scale == nan_scale ? NAN : scale == 0 ? 0x1p-127F : bits_as<float>(scale << 23);
        const auto eight = elements<packet_size>(codes.data, row, col);
        Packet values;
        for (int i = 0; i < packet_size; ++i) values[i] = e4m3_value(eight.at[i]) * factor;
        store(out, row, col, values);
      });
}

}  // namespace sheaf::mx
