#include "kernels/dilated_conv.hpp"

#include "kernels/launch.hpp"
#include "kernels/math.hpp"
#include "kernels/reduce.hpp"

namespace sheaf {
namespace {

template <class T, class V>
struct Taps {
  View1<const std::int32_t> position;
  View2<const T> x;
  View2<const float> taps;
  Index dilation;

  explicit Taps(const DilatedConv& conv)
      : position(TableView(conv.table).position),
        x(view_of<const T>(conv.x)),
        taps(view_of(conv.taps, conv.x.cols, conv.width)),
        dilation(conv.dilation) {}

  /// How far back a tap reads.
  SHEAF_INLINE Index lag(Index tap) const { return (cols_of(taps) - 1 - tap) * dilation; }
  /// An unused row's position is negative.
  SHEAF_INLINE bool reaches(Index row, Index tap) const {
    return row < rows_of(x) && position(row) >= lag(tap);
  }

  SHEAF_INLINE V weight(Index col, Index tap) const {
    Kokkos::Array<float, width_of<V>> values;
    for (int i = 0; i < width_of<V>; ++i) values[i] = taps(col + i, tap);
    return bits_as<V>(values);
  }

  SHEAF_INLINE V sum(Index row, Index col) const {
    V total{};
    for (Index tap = 0; tap < cols_of(taps); ++tap) {
      if (reaches(row, tap)) total += weight(col, tap) * load<V>(x, row - lag(tap), col);
    }
    return total;
  }
};

template <class T, class V>
void forward(const Device& device, const Taps<T, V>& conv, View2<T> out) {
  for_values<V>(
      device, "Sheaf::Conv::forward", rows_of(out), cols_of(out),
      KOKKOS_LAMBDA(Index row, Index col) { store(out, row, col, silu(conv.sum(row, col))); });
}

template <class T, class V>
void backward(const Device& device, const Taps<T, V>& conv, View2<T> grad, View2<T> dx,
              View2<float> partials) {
  const Index rows = rows_of(grad);
  const Index width = cols_of(conv.taps);
  for_values<V>(
      device, "Sheaf::Conv::activation_grad", rows, cols_of(grad), KOKKOS_LAMBDA(Index row, Index col) {
        const V sum = conv.sum(row, col);
        store(grad, row, col, load<V>(grad, row, col) * silu_slope(sum, sigmoid(sum)));
      });
  for_values<V>(
      device, "Sheaf::Conv::input_grad", rows, cols_of(grad), KOKKOS_LAMBDA(Index row, Index col) {
        V total{};
        for (Index tap = 0; tap < width; ++tap) {
          const Index reader = row + conv.lag(tap);
          if (conv.reaches(reader, tap)) total += conv.weight(col, tap) * load<V>(grad, reader, col);
        }
        store(dx, row, col, total);
      });
  for_values<V>(
      device, "Sheaf::Conv::tap_grad", rows_of(partials), cols_of(grad),
      KOKKOS_LAMBDA(Index strip, Index col) {
        for (Index tap = 0; tap < width; ++tap) {
          V total{};
          for (Index row = strip * DilatedConv::strip_rows; row < (strip + 1) * DilatedConv::strip_rows;
               ++row) {
            if (conv.reaches(row, tap))
              total += load<V>(grad, row, col) * load<V>(conv.x, row - conv.lag(tap), col);
          }
          const auto values = bits_as<Kokkos::Array<float, width_of<V>>>(total);
          for (int i = 0; i < width_of<V>; ++i) partials(strip, (col + i) * width + tap) = values[i];
        }
      });
}

}  // namespace

void convolve(const Device& device, const DilatedConv& conv, const Matrix& out) {
  with_values(out.type, holds_packets({conv.x, out}),
              [&]<class T, class V>(T, V) { forward(device, Taps<T, V>(conv), view_of<T>(out)); });
}

void convolve_backward(const Device& device, const DilatedConv& conv, const Matrix& d_out, const Matrix& dx,
                       float* d_taps, float* partials) {
  const Index count = conv.x.cols * conv.width;
  const Matrix strips{d_taps != nullptr ? partials : nullptr, DType::f32,
                      ceil_div(conv.x.rows, DilatedConv::strip_rows), count, count};
  with_values(dx.type, holds_packets({conv.x, d_out, dx}), [&]<class T, class V>(T, V) {
    backward(device, Taps<T, V>(conv), view_of<T>(d_out), view_of<T>(dx), view_of<float>(strips));
  });
  if (strips && count > 0) sum_rows(device, strips, d_taps, true);
}

}  // namespace sheaf
