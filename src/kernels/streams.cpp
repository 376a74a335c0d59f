#include "kernels/streams.hpp"

#include "kernels/launch.hpp"
#include "kernels/math.hpp"

namespace sheaf {
namespace {

template <class V, class T>
void spread(const Device& device, Index width, View2<const float> weights, View2<const T> x,
            View2<const T> addend, View2<T> out) {
  const Index streams = cols_of(out) / width;
  const Index pitch = cols_of(x) > width ? width : 0;
  for_values<V>(
      device, "Sheaf::Streams::spread", rows_of(out), width, KOKKOS_LAMBDA(Index row, Index col) {
        for (Index s = 0; s < streams; ++s) {
          V value = load<V>(x, row, s * pitch + col) * (weights.data() ? weights(row, s) : 1.0F);
          if (addend.data()) value += load<V>(addend, row, s * width + col);
          store(out, row, s * width + col, value);
        }
      });
}

template <class V, class T>
void sum(const Device& device, View2<const float> weights, View2<const T> all, View2<T> out) {
  const Index width = cols_of(out);
  const Index streams = cols_of(all) / width;
  for_values<V>(
      device, "Sheaf::Streams::sum", rows_of(out), width, KOKKOS_LAMBDA(Index row, Index col) {
        V total{};
        for (Index s = 0; s < streams; ++s)
          total += load<V>(all, row, s * width + col) * (weights.data() ? weights(row, s) : 1.0F);
        store(out, row, col, total);
      });
}

template <class V, class T>
void dot(const Device& device, View2<const T> all, View2<const T> x, View2<float> out) {
  const Index streams = cols_of(out);
  const Index width = cols_of(all) / streams;
  const Index pitch = cols_of(x) > width ? width : 0;
  for_items(
      device, "Sheaf::Streams::dot", rows_of(out) * streams, lanes_for(width / width_of<V>),
      KOKKOS_LAMBDA(const VectorLoops& loops, Index item) {
        const Index row = item / streams;
        const Index s = item % streams;
        const float total = loops.sum<V>(
            width, [&](int c) { return load<V>(all, row, s * width + c) * load<V>(x, row, s * pitch + c); });
        loops.once([&] { out(row, s) = total; });
      });
}

template <class V, class T>
void mix(const Device& device, View2<const T> all, View2<const T> gates, View2<T> out) {
  const Index width = cols_of(out);
  const float share = static_cast<float>(width) / static_cast<float>(cols_of(all));
  for_values<V>(
      device, "Sheaf::Streams::mix", rows_of(out), width, KOKKOS_LAMBDA(Index row, Index col) {
        V total{};
        for (Index at = col; at < cols_of(all); at += width)
          total += load<V>(all, row, at) * sigmoid(load<V>(gates, row, at));
        store(out, row, col, total * share);
      });
}

template <class V, class T>
void unmix(const Device& device, View2<const T> all, View2<const T> gates, View2<const T> d_out,
           View2<T> d_all, View2<T> d_gates) {
  const Index width = cols_of(d_out);
  const float share = static_cast<float>(width) / static_cast<float>(cols_of(all));
  for_values<V>(
      device, "Sheaf::Streams::mix_backward", rows_of(all), width, KOKKOS_LAMBDA(Index row, Index col) {
        const V d_term = load<V>(d_out, row, col) * share;
        for (Index at = col; at < cols_of(all); at += width) {
          const V open = sigmoid(load<V>(gates, row, at));
          store(d_all, row, at, d_term * open);
          store(d_gates, row, at, d_term * load<V>(all, row, at) * open * (1.0F - open));
        }
      });
}

struct Squashed {
  float value;
  float slope;
};

SHEAF_INLINE Squashed squashed(Squash::Kind kind, float x) {
  constexpr float floor = 1e-6F;  // transformers', which bounds the root's slope
  const float root = Kokkos::sqrt(Kokkos::max(Kokkos::abs(x), float{floor}));
  const float open = sigmoid(kind != Squash::Kind::sigmoid_of_root || x == 0 ? x : x > 0 ? root : -root);
  switch (kind) {
    case Squash::Kind::silu:
      return {x * open, silu_slope(x, open)};
    case Squash::Kind::twice_sigmoid:
      return {2 * open, 2 * open * (1 - open)};
    case Squash::Kind::sigmoid_of_root:
      break;
  }
  return {open, Kokkos::abs(x) >= floor ? open * (1 - open) / (2 * root) : 0.0F};
}

/// The function, or with `d_out` the gradient of `x`.
template <class Grad, class T>
void apply(const Device& device, Squash function, View2<const float> x, View2<const Grad> d_out,
           View2<T> out) {
  for_values<float>(
      device, "Sheaf::Streams::squash", rows_of(x), cols_of(x), KOKKOS_LAMBDA(Index row, Index col) {
        const Squashed at = squashed(function.kind, function.scale * x(row, col));
        store(out, row, col,
              d_out.data() ? load<float>(d_out, row, col) * at.slope * function.scale : at.value);
      });
}

}  // namespace

void spread_to_streams(const Device& device, const ConstMatrix& weights, const ConstMatrix& x,
                       const ConstMatrix& addend, const Matrix& out) {
  const Index width = weights ? out.cols / weights.cols : x.cols;
  with_values(out.type, holds_packets({x.col_range(0, width), addend, out}), [&]<class T, class V>(T, V) {
    spread<V>(device, width, view_of<const float>(weights), view_of<const T>(x), view_of<const T>(addend),
              view_of<T>(out));
  });
}

void sum_streams(const Device& device, const ConstMatrix& weights, const ConstMatrix& streams,
                 const Matrix& out) {
  with_values(out.type, holds_packets({streams, out}), [&]<class T, class V>(T, V) {
    sum<V>(device, view_of<const float>(weights), view_of<const T>(streams), view_of<T>(out));
  });
}

void dot_streams(const Device& device, const ConstMatrix& streams, const ConstMatrix& x, const Matrix& out) {
  with_values(x.type, holds_packets({streams.col_range(0, streams.cols / out.cols), x}),
              [&]<class T, class V>(T, V) {
                dot<V>(device, view_of<const T>(streams), view_of<const T>(x), view_of<float>(out));
              });
}

void mix_streams(const Device& device, const ConstMatrix& streams, const ConstMatrix& gates,
                 const Matrix& out) {
  with_values(out.type, holds_packets({streams, gates, out}), [&]<class T, class V>(T, V) {
    mix<V>(device, view_of<const T>(streams), view_of<const T>(gates), view_of<T>(out));
  });
}

void mix_streams_backward(const Device& device, const ConstMatrix& streams, const ConstMatrix& gates,
                          const ConstMatrix& d_out, const Matrix& d_streams, const Matrix& d_gates) {
  with_values(d_out.type, holds_packets({streams, gates, d_out, d_streams, d_gates}),
              [&]<class T, class V>(T, V) {
                unmix<V>(device, view_of<const T>(streams), view_of<const T>(gates), view_of<const T>(d_out),
                         view_of<T>(d_streams), view_of<T>(d_gates));
              });
}

void squash(const Device& device, Squash function, const ConstMatrix& x, const Matrix& out) {
  squash_backward(device, function, x, {}, out);
}

void squash_backward(const Device& device, Squash function, const ConstMatrix& x, const ConstMatrix& d_out,
                     const Matrix& dx) {
  with_scalar(d_out.type, [&]<class Grad>(Grad) {
    with_scalar(dx.type, [&]<class T>(T) {
      apply(device, function, view_of<const float>(x), view_of<const Grad>(d_out), view_of<T>(dx));
    });
  });
}

}  // namespace sheaf
