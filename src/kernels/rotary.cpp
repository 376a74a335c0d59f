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
  with_values(x.type, holds_packets({x, out}) && rotates_packets(head_size, angles), [&](auto t, auto v) {
    rotate(t, v, device, x, static_cast<int>(head_size), angles, inverse ? -1.0F : 1.0F, out);
  });
}

}  // namespace sheaf
