#include "kernels/dilated_conv.hpp"

#include "kernels/launch.hpp"
#include "kernels/math.hpp"
#include "kernels/reduce.hpp"

namespace sheaf {
namespace {

constexpr int band_rows = 8;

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

  /// Calls `use(row, sum)` for a band's rows, which share the loads of the taps. The `Transposed` convolution
  /// reads the later rows.
  template <bool Transposed, class Use>
  SHEAF_INLINE void sum_band(const View2<const T>& from, Index band, Index col, const Use& use) const {
    V totals[band_rows]{};
    for (Index tap = 0; tap < cols_of(taps); ++tap) {
      const V factor = weight(col, tap);
      for (int i = 0; i < band_rows; ++i) {
        const Index reader = band * band_rows + i + (Transposed ? lag(tap) : 0);
        if (reaches(reader, tap))
          totals[i] += factor * load<V>(from, Transposed ? reader : reader - lag(tap), col);
      }
    }
    for (int i = 0; i < band_rows; ++i) {
      if (band * band_rows + i < rows_of(x)) use(band * band_rows + i, totals[i]);
    }
  }

  Index bands() const { return ceil_div(rows_of(x), band_rows); }
};

template <class T, class V>
void forward(const Device& device, const Taps<T, V>& conv, View2<T> out) {
  for_values<V>(
      device, "Sheaf::Conv::forward", conv.bands(), cols_of(out), KOKKOS_LAMBDA(Index band, Index col) {
        conv.template sum_band<false>(conv.x, band, col,
                                      [&](Index row, const V& sum) { store(out, row, col, silu(sum)); });
      });
}

template <class T, class V>
void backward(const Device& device, const Taps<T, V>& conv, View2<T> grad, View2<T> dx,
              View2<float> partials) {
  const Index width = cols_of(conv.taps);
  for_values<V>(
      device, "Sheaf::Conv::activation_grad", conv.bands(), cols_of(grad),
      KOKKOS_LAMBDA(Index band, Index col) {
        conv.template sum_band<false>(conv.x, band, col, [&](Index row, const V& sum) {
          store(grad, row, col, load<V>(grad, row, col) * silu_slope(sum, sigmoid(sum)));
        });
      });
  const View2<const T> d_sums = grad;
  for_values<V>(
      device, "Sheaf::Conv::input_grad", conv.bands(), cols_of(grad), KOKKOS_LAMBDA(Index band, Index col) {
        conv.template sum_band<true>(d_sums, band, col,
                                     [&](Index row, const V& sum) { store(dx, row, col, sum); });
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
