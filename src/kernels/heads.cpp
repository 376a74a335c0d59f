#include "kernels/heads.hpp"

#include "kernels/launch.hpp"

namespace sheaf {
namespace {

template <class T, class V>
void copy(T, V, const Device& device, const HeadColumns& from, const HeadColumns& to) {
  const auto in = view_of<const T>(from.matrix);
  const auto out = view_of<T>(to.matrix);
  const Index in_pitch = from.pitch;
  const Index out_pitch = to.pitch;
  const Index filled = from.width;
  const Index terms = to.pitch == 0 ? to.heads : 1;
  const auto width = static_cast<std::uint32_t>(to.width);
  for_values<V>(
      device, "Sheaf::Heads::copy", to.matrix.rows, to.heads / terms * to.width,
      KOKKOS_LAMBDA(Index row, Index item) {
        const Index head = static_cast<std::uint32_t>(item) / width;
        const Index col = static_cast<std::uint32_t>(item) % width;
        V sum{};
        for (Index term = 0; term < terms && col < filled; ++term)
          sum += load<V>(in, row, (head + term) * in_pitch + col);
        store(out, row, head * out_pitch + col, sum);
      });
}

template <class T>
void rotate(T, const Device& device, const HeadColumns& x, const ConstMatrix& table, bool interleaved,
            float direction) {
  const auto values = view_of<T>(x.matrix);
  const auto angles = view_of<const float>(table);
  const Index pitch = x.pitch;
  const auto pairs = static_cast<std::uint32_t>(x.width / 2);
  for_values<float>(
      device, "Sheaf::Heads::rotate", x.matrix.rows, (x.pitch == 0 ? 1 : x.heads) * pairs,
      KOKKOS_LAMBDA(Index row, Index item) {
        const Index pair = static_cast<std::uint32_t>(item) % pairs;
        const Index col =
            Index{static_cast<std::uint32_t>(item) / pairs} * pitch + (interleaved ? 2 * pair : pair);
        const Index partner = col + (interleaved ? 1 : Index{pairs});
        const float first = load<float>(values, row, col);
        const float second = load<float>(values, row, partner);
        const float cosine = angles(row, pair);
        const float sine = angles(row, pairs + pair) * direction;
        store(values, row, col, first * cosine - second * sine);
        store(values, row, partner, second * cosine + first * sine);
      });
}

}  // namespace

void copy_heads(const Device& device, const HeadColumns& from, const HeadColumns& to) {
  const bool packets = holds_packets({from.matrix, to.matrix}) &&
                       (from.pitch | from.width | to.pitch | to.width) % packet_size == 0;
  with_values(to.matrix.type, packets, [&](auto t, auto v) { copy(t, v, device, from, to); });
}

void rotate_columns(const Device& device, const HeadColumns& x, const ConstMatrix& angles, bool interleaved,
                    bool inverse) {
  with_scalar(x.matrix.type,
              [&](auto t) { rotate(t, device, x, angles, interleaved, inverse ? -1.0F : 1.0F); });
}

}  // namespace sheaf
