#include "kernels/dilated_conv.hpp"

#include "core/team_intrinsics.hpp"
#include "kernels/launch.hpp"
#include "kernels/math.hpp"
#include "kernels/reduce.hpp"

namespace sheaf {
namespace {

/// Rows that share the loads of the taps.
constexpr int band_rows = 8;

template <class T, class V>
struct Taps {
  View1<const std::int32_t> position;
  View2<const T> x;
  View2<float> weights;  ///< [width, channels], at the start of the scratch memory
  Index dilation;

  Taps(const Device& device, const DilatedConv& conv)
      : position(TableView(conv.table).position),
        x(view_of<const T>(conv.x)),
        weights(view_of(conv.scratch, conv.width, conv.x.cols)),
        dilation(conv.dilation) {
    transpose(device, view_of(conv.taps, conv.x.cols, conv.width), weights);
  }

  static void transpose(const Device& device, View2<const float> from, View2<float> to) {
    for_values<float>(
        device, "Sheaf::Conv::transpose", rows_of(to), cols_of(to),
        KOKKOS_LAMBDA(Index tap, Index col) { to(tap, col) = from(col, tap); });
  }

  Index bands() const { return ceil_div(rows_of(x), band_rows); }

  /// How far back a tap reads.
  SHEAF_INLINE Index lag(Index tap) const { return (rows_of(weights) - 1 - tap) * dilation; }

  /// An unused row's position is negative.
  SHEAF_INLINE bool reaches(Index row, Index tap) const {
    return row < rows_of(x) && position(row) >= lag(tap);
  }

  /// Calls `body(reaches)` for so many rows from `first` on. If all reach every tap, as most do, the test is
  /// a constant: a GPU's loads would wait for each other behind branches.
  template <class Body>
  SHEAF_INLINE void with_reach(Index first, Index rows, const Body& body) const {
    const Index last = first + rows - 1;
    if (last < rows_of(x) && reaches(first, 0) && position(last) - position(first) == rows - 1) {
      body([](Index, Index) { return true; });
    } else {
      body([&](Index row, Index tap) { return reaches(row, tap); });
    }
  }

  /// Calls `use(row, sum)` for a band's rows. The `Transposed` convolution reads the later rows.
  template <bool Transposed, class From, class Use>
  SHEAF_INLINE void sum_band(const From& from, Index band, Index col, const Use& use) const {
    V totals[band_rows]{};
    with_reach(band * band_rows, band_rows + (Transposed ? lag(0) : 0),
               [&](const auto& is_read) SHEAF_INLINE_LAMBDA {
                 for (Index tap = 0; tap < rows_of(weights); ++tap) {
                   const V weight = load<V>(weights, tap, col);
                   for (int i = 0; i < band_rows; ++i) {
                     const Index reader = band * band_rows + i + (Transposed ? lag(tap) : 0);
                     if (is_read(reader, tap))
                       totals[i] += weight * load<V>(from, Transposed ? reader : reader - lag(tap), col);
                   }
                 }
               });
    for (int i = 0; i < band_rows; ++i) {
      if (band * band_rows + i < rows_of(x)) use(band * band_rows + i, totals[i]);
    }
  }
};

template <class T, class V, class Out>
void forward(const Device& device, const Taps<T, V>& conv, bool activates, View2<Out> out) {
  for_values<V>(
      device, "Sheaf::Conv::forward", conv.bands(), cols_of(out), KOKKOS_LAMBDA(Index band, Index col) {
        conv.template sum_band<false>(conv.x, band, col, [&](Index row, const V& sum) {
          store(out, row, col, activates ? silu(sum) : sum);
        });
      });
}

template <class T, class V, class Out>
void activation_grad(const Device& device, const Taps<T, V>& conv, View2<Out> grad) {
  for_values<V>(
      device, "Sheaf::Conv::activation_grad", conv.bands(), cols_of(grad),
      KOKKOS_LAMBDA(Index band, Index col) {
        conv.template sum_band<false>(conv.x, band, col, [&](Index row, const V& sum) {
          store(grad, row, col, load<V>(grad, row, col) * silu_slope(sum, sigmoid(sum)));
        });
      });
}

template <class T, class V, class Out>
void input_grad(const Device& device, const Taps<T, V>& conv, View2<Out> grad, View2<T> dx) {
  for_values<V>(
      device, "Sheaf::Conv::input_grad", conv.bands(), cols_of(grad), KOKKOS_LAMBDA(Index band, Index col) {
        conv.template sum_band<true>(grad, band, col,
                                     [&](Index row, const V& sum) { store(dx, row, col, sum); });
      });
}

/// Each strip of rows has a row of `partials`. A host takes a few of its rows at a time, so that they stay in
/// its cache from one column to the next.
template <class T, class V, class Out>
void tap_grad(const Device& device, const Taps<T, V>& conv, View2<Out> grad, View2<float> partials) {
  constexpr Index rows_at_once = exec_is_host ? 16 : DilatedConv::strip_rows;
  constexpr int taps_at_once = 4;
  const Index width = rows_of(conv.weights);
  for (Index first = 0; first < DilatedConv::strip_rows; first += rows_at_once) {
    for_values<V>(
        device, "Sheaf::Conv::tap_grad", rows_of(partials), cols_of(grad),
        KOKKOS_LAMBDA(Index strip, Index col) {
          const Index top = strip * DilatedConv::strip_rows + first;
          for (Index tap = 0; tap < width; tap += taps_at_once) {
            V totals[taps_at_once]{};
            conv.with_reach(top, rows_at_once, [&](const auto& is_read) SHEAF_INLINE_LAMBDA {
              SHEAF_UNROLL(2)
              for (Index row = top; row < top + rows_at_once; ++row) {
                for (int i = 0; i < taps_at_once; ++i) {
                  const Index near = Kokkos::min(tap + i, width - 1);
                  if (is_read(row, near))
                    totals[i] += load<V>(grad, row, col) * load<V>(conv.x, row - conv.lag(near), col);
                }
              }
            });
            for (int i = 0; i < taps_at_once; ++i) {
              const auto values = bits_as<Kokkos::Array<float, width_of<V>>>(totals[i]);
              for (int j = 0; j < width_of<V> && tap + i < width; ++j) {
                float& sum = partials(strip, (col + j) * width + tap + i);
                sum = values[j] + (first > 0 ? sum : 0.0F);
              }
            }
          }
        });
  }
}

/// Calls `function(taps, a view of out)`.
template <class Function>
void with_taps(const Device& device, const DilatedConv& conv, const Matrix& out, const Matrix& dx,
               const Function& function) {
  with_values(conv.x.type, holds_packets({conv.x, out, dx}), [&]<class T, class V>(T, V) {
    const Taps<T, V> taps(device, conv);
    out.type == DType::f32 ? function(taps, view_of<float>(out)) : function(taps, view_of<T>(out));
  });
}

}  // namespace

void convolve(const Device& device, const DilatedConv& conv, const Matrix& out) {
  with_taps(device, conv, out, {},
            [&](const auto& taps, const auto& to) { forward(device, taps, conv.activates, to); });
}

void convolve_backward(const Device& device, const DilatedConv& conv, const Matrix& d_out, const Matrix& dx,
                       float* d_taps, bool accumulate) {
  const Index count = conv.x.cols * conv.width;
  const Index strips = ceil_div(conv.x.rows, DilatedConv::strip_rows);
  const Matrix partials = Matrix{conv.scratch, DType::f32, 1 + strips, count, count}.row_range(1, strips);
  with_taps(device, conv, d_out, dx, [&]<class T, class V>(const Taps<T, V>& taps, const auto& grad) {
    if (conv.activates) activation_grad(device, taps, grad);
    input_grad(device, taps, grad, view_of<T>(dx));
    if (d_taps != nullptr) tap_grad(device, taps, grad, view_of<float>(partials));
  });
  if (d_taps != nullptr && count > 0) sum_rows(device, partials, d_taps, accumulate);
}

}  // namespace sheaf
