#include "kernels/rotary.hpp"

#include "kernels/launch.hpp"
#include "kernels/rotation.hpp"

namespace sheaf {
namespace {

template <class T, class V>
void rotate(T, V, const Device& device, const Matrix& x, int head_size, const Matrix& table, float direction,
            const Matrix& result) {
  const auto in = x.as<const T>();
  const auto out = result.as<T>();
  const auto angles = table.as<const float>();
  for_values<V>(
      device, "Sheaf::Rotary::rotate", in.rows, in.cols, KOKKOS_LAMBDA(Index row, Index col) {
        const int in_head = static_cast<int>(col) % head_size;
        const T* head = &in(row, col - in_head);
        const Rotation rotation{angles.row(row), static_cast<int>(angles.cols / 2), direction};
        store(&out(row, col), rotation.apply<V>(in_head, [&](int c) { return load<V>(head + c); }));
      });
}

template <class T>
struct alignas(4 * sizeof(T)) Four {
  T value[4];
};

/// For whole heads whose halves end in the middle of a packet, as the vision encoder's of 72 do. A thread
/// turns four pairs, as if they were a head of eight.
template <class T>
void rotate_fours(T, const Device& device, const Matrix& x, const Matrix& table, float direction,
                  const Matrix& result) {
  const auto in = x.as<const T>();
  const auto out = result.as<T>();
  const auto angles = table.as<const float>();
  const auto pairs = static_cast<int>(angles.cols / 2);
  for_values<Packet>(
      device, "Sheaf::Rotary::rotate", in.rows, in.cols, KOKKOS_LAMBDA(Index row, Index item) {
        const int pair = static_cast<int>(item) / 2 % pairs;
        const Index col = item - pair;
        Four<T> values[2];
        float turns[8];
        for (int half = 0; half < 2; ++half) {
          values[half] = reinterpret_cast<const Four<T>&>(in(row, col + half * pairs));
          const auto four = reinterpret_cast<const Four<float>&>(angles(row, pair + half * pairs));
          for (int i = 0; i < 4; ++i) turns[4 * half + i] = four.value[i];
        }
        const Rotation rotation{turns, 4, direction};
        const auto read = [&](int c) { return load<float>(&values[c / 4].value[c % 4]); };
        for (int half = 0; half < 2; ++half) {
          Four<T> turned;
          for (int i = 0; i < 4; ++i) store(&turned.value[i], rotation.apply<float>(4 * half + i, read));
          reinterpret_cast<Four<T>&>(out(row, col + half * pairs)) = turned;
        }
      });
}

}  // namespace

void rotary_angles(const Device& device, const PieceTable& table, const float* inverse_frequencies,
                   const Matrix& angles) {
  const auto out = angles.as<float>();
  const Index pairs = angles.cols / 2;
  const std::int32_t* const position = table.position;
  for_values<float>(
      device, "Sheaf::Rotary::angles", table.rows, pairs, KOKKOS_LAMBDA(Index row, Index pair) {
        store_angle(out, row, pair, static_cast<float>(position[row]) * inverse_frequencies[pair]);
      });
}

void rotate_heads(const Device& device, const Matrix& x, Index head_size, const Matrix& angles, bool inverse,
                  const Matrix& out) {
  const float direction = inverse ? -1.0F : 1.0F;
  const bool packets = holds_packets({x, out}) && rotates_packets(head_size, angles);
  if (!packets && angles.cols == head_size && holds_packets({x, out, angles})) {
    with_scalar(x.type, [&](auto t) { rotate_fours(t, device, x, angles, direction, out); });
    return;
  }
  with_values(x.type, packets, [&](auto t, auto v) {
    rotate(t, v, device, x, static_cast<int>(head_size), angles, direction, out);
  });
}

}  // namespace sheaf
