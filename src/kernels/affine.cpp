#include "kernels/affine.hpp"

#include "kernels/launch.hpp"
#include "kernels/math.hpp"
#include "kernels/reduce.hpp"

namespace sheaf {
namespace {

/// A thread sums this many rows of its columns.
constexpr Index strip_rows = 16;

/// out += Σ d_out over the rows, each value times the normalised `norm.x` if that is present.
template <class T, class V>
void add_columns(T, V, const Device& device, const Matrix& grad, const LayerNormArgs& norm, float* partials,
                 float* out) {
  const auto d_out = grad.as<const T>();
  const auto x = norm.x.as<const float>();
  const RowStatistics* const statistics = norm.statistics;
  const Matrix strips{partials, DType::f32, ceil_div(grad.rows, strip_rows), grad.cols, grad.cols};
  const auto sums = strips.as<float>();
  for_values<V>(
      device, "Sheaf::Affine::sum_columns", sums.rows, sums.cols, KOKKOS_LAMBDA(Index strip, Index col) {
        const Index end = Kokkos::min((strip + 1) * strip_rows, d_out.rows);
        V sum{};
        // A branch inside the loop would keep its loads apart.
        if (x.data == nullptr) {
          SHEAF_UNROLL(8)
          for (Index row = strip * strip_rows; row < end; ++row) sum += load<V>(&d_out(row, col));
        } else {
          SHEAF_UNROLL(4)
          for (Index row = strip * strip_rows; row < end; ++row) {
            const RowStatistics own = statistics[row];
            sum += load<V>(&d_out(row, col)) * ((load<V>(&x(row, col)) - own.mean) * own.scale);
          }
        }
        store(&sums(strip, col), sum);
      });
  sum_rows(device, strips, out, true);
}

template <class T, class V>
void bias_forward(T, V, const Device& device, const MatrixOf<const float>& sums, const float* bias,
                  const Matrix& extra, Index used, const Matrix& result) {
  const auto addend = extra.as<const T>();
  const auto out = result.as<T>();
  for_values<V>(
      device, "Sheaf::Affine::add_bias", out.rows, out.cols, KOKKOS_LAMBDA(Index row, Index col) {
        V value = load<V>(&sums(row, col)) + load<V>(bias + col);
        if (addend.data != nullptr) value += load<V>(&addend(row, col));
        store(&out(row, col), row < used ? value : V{});
      });
}

template <class T, class V>
SHEAF_INLINE void store_in_two(const MatrixOf<T>& value, const MatrixOf<T>& rest, Index row, Index col,
                               const V& exact) {
  store(&value(row, col), exact);
  if (rest.data != nullptr) store(&rest(row, col), exact - load<V>(&value(row, col)));
}

template <class T, class V>
void split(T, V, const Device& device, const MatrixOf<const float>& exact, const Rounded& out) {
  const auto value = out.value.as<T>();
  const auto rest = out.rest.as<T>();
  for_values<V>(
      device, "Sheaf::Affine::round", exact.rows, exact.cols, KOKKOS_LAMBDA(Index row, Index col) {
        store_in_two(value, rest, row, col, load<V>(&exact(row, col)));
      });
}

/// GELU is x × Φ(x), for the normal distribution or its approximation by tanh.
template <class V>
struct Distribution {
  V below;    ///< Φ
  V density;  ///< Φ′
};

SHEAF_INLINE float erf_of(float x) { return Kokkos::erf(x); }

SHEAF_INLINE Packet erf_of(Packet x) {
  for (int i = 0; i < packet_size; ++i) x[i] = erf_of(x[i]);
  return x;
}

template <class V>
SHEAF_INLINE Distribution<V> distribution(Gelu kind, const V& x) {
  if (kind == Gelu::erf) return {0.5F + 0.5F * erf_of(x * 0.70710678F), 0.39894228F * exp_of(-0.5F * x * x)};
  // (1 + tanh u) / 2 is the sigmoid of 2u.
  constexpr float slope = 1.59576912F;
  constexpr float cubic = 0.044715F * slope;
  const V below = sigmoid(x * (slope + cubic * x * x));
  return {below, below * (1.0F - below) * (slope + 3 * cubic * x * x)};
}

template <class T, class V>
void activate(T, V, const Device& device, Gelu kind, const MatrixOf<const float>& sums, const float* bias,
              Index used, const Matrix& input, const Rounded& out) {
  const auto in = input.as<T>();
  const auto value = out.value.as<T>();
  const auto rest = out.rest.as<T>();
  for_values<V>(
      device, "Sheaf::Affine::gelu", in.rows, in.cols, KOKKOS_LAMBDA(Index row, Index col) {
        const V x = row < used ? load<V>(&sums(row, col)) + load<V>(bias + col) : V{};
        store(&in(row, col), x);
        store_in_two(value, rest, row, col, x * distribution(kind, x).below);
      });
}

template <class T, class V>
void activate_backward(T, V, const Device& device, Gelu kind, const Matrix& input, const Matrix& result) {
  const auto in = input.as<const T>();
  const auto out = result.as<T>();
  for_values<V>(
      device, "Sheaf::Affine::gelu_backward", in.rows, in.cols, KOKKOS_LAMBDA(Index row, Index col) {
        const V x = load<V>(&in(row, col));
        const Distribution<V> at = distribution(kind, x);
        store(&out(row, col), load<V>(&out(row, col)) * (at.below + x * at.density));
      });
}

/// The mean of `term(col)` over a row.
template <class V, class Term>
SHEAF_INLINE float row_mean(const Lanes& lanes, int size, Term term) {
  V sum{};
  SHEAF_UNROLL(4)
  for (int c = lanes.index() * width_of<V>; c < size; c += lanes.count() * width_of<V>) sum += term(c);
  return lanes.sum(sum_of(sum)) / static_cast<float>(size);
}

template <class T, class V>
void norm_forward(T, V, const Device& device, const LayerNormArgs& args, const Matrix& result) {
  const auto x = args.x.as<const float>();
  const auto out = result.as<T>();
  const auto size = static_cast<int>(x.cols);
  for_items(
      device, "Sheaf::Affine::norm", x.rows, lanes_for(size / width_of<V>),
      KOKKOS_LAMBDA(const Lanes& lanes, Index row) {
        const float* const values = x.row(row);
        const float mean = row_mean<V>(lanes, size, [&](int c) { return load<V>(values + c); });
        const auto centred = [&](int c) { return load<V>(values + c) - mean; };
        const float scale = Kokkos::rsqrt(
            row_mean<V>(lanes, size, [&](int c) { return centred(c) * centred(c); }) + args.eps);
        if (lanes.index() == 0) args.statistics[row] = {mean, scale};
        for (int c = lanes.index() * width_of<V>; c < size; c += lanes.count() * width_of<V>)
          store(&out(row, c), centred(c) * scale * load<V>(args.weight + c) + load<V>(args.bias + c));
      });
}

template <class T, class V>
void norm_backward(T, V, const Device& device, const LayerNormArgs& args, const LayerNormGrads& grads) {
  const auto x = args.x.as<const float>();
  const auto d_out = grads.out.as<const T>();
  const auto d_x = grads.x.as<T>();
  const auto size = static_cast<int>(x.cols);
  const bool add = grads.add_to_x;
  for_items(
      device, "Sheaf::Affine::norm_backward", x.rows, lanes_for(size / width_of<V>),
      KOKKOS_LAMBDA(const Lanes& lanes, Index row) {
        const RowStatistics own = args.statistics[row];
        const float* const values = x.row(row);
        const T* const d_values = d_out.row(row);
        const float* const weight = args.weight;
        const auto normed = [&](int c) { return (load<V>(values + c) - own.mean) * own.scale; };
        const auto d_normed = [&](int c) { return load<V>(d_values + c) * load<V>(weight + c); };
        const float shift = row_mean<V>(lanes, size, d_normed);
        const float pull = row_mean<V>(lanes, size, [&](int c) { return d_normed(c) * normed(c); });
        for (int c = lanes.index() * width_of<V>; c < size; c += lanes.count() * width_of<V>) {
          const V before = add ? load<V>(&d_x(row, c)) : V{};
          store(&d_x(row, c), before + (d_normed(c) - shift - normed(c) * pull) * own.scale);
        }
      });
}

}  // namespace

void round_in_two(const Device& device, const Matrix& exact, const Rounded& out) {
  with_values(out.value.type, holds_packets({exact, out.value, out.rest}),
              [&](auto t, auto v) { split(t, v, device, exact.as<const float>(), out); });
}

void add_bias(const Device& device, const Matrix& sums, const float* bias, const Matrix& addend, Index used,
              const Matrix& out) {
  with_values(out.type, holds_packets({sums, addend, out}), [&](auto t, auto v) {
    bias_forward(t, v, device, sums.as<const float>(), bias, addend, used, out);
  });
}

void bias_gradient(const Device& device, const Matrix& d_out, float* partials, float* d_bias) {
  with_values(d_out.type, holds_packets({d_out}),
              [&](auto t, auto v) { add_columns(t, v, device, d_out, {}, partials, d_bias); });
}

void add_bias_gelu(const Device& device, Gelu kind, const Matrix& sums, const float* bias, Index used,
                   const Matrix& x, const Rounded& out) {
  with_values(x.type, holds_packets({sums, x, out.value, out.rest}), [&](auto t, auto v) {
    activate(t, v, device, kind, sums.as<const float>(), bias, used, x, out);
  });
}

void gelu_backward(const Device& device, Gelu kind, const Matrix& x, const Matrix& grad) {
  with_values(x.type, holds_packets({x, grad}),
              [&](auto t, auto v) { activate_backward(t, v, device, kind, x, grad); });
}

void layer_norm(const Device& device, const LayerNormArgs& args, const Matrix& out) {
  with_values(out.type, holds_packets({args.x, out}),
              [&](auto t, auto v) { norm_forward(t, v, device, args, out); });
}

void layer_norm_backward(const Device& device, const LayerNormArgs& args, const LayerNormGrads& grads) {
  with_values(grads.out.type, holds_packets({args.x, grads.out, grads.x}), [&](auto t, auto v) {
    add_columns(t, v, device, grads.out, args, grads.partials, grads.weight);
    norm_backward(t, v, device, args, grads);
  });
  bias_gradient(device, grads.out, grads.partials, grads.bias);
}

}  // namespace sheaf
