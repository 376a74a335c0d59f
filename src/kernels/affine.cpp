#include "kernels/affine.hpp"

#include "core/gelu.hpp"
#include "kernels/launch.hpp"
#include "kernels/math.hpp"
#include "kernels/reduce.hpp"

namespace sheaf {
namespace {

/// A thread sums this many rows of its columns.
constexpr Index strip_rows = 16;

/// out = Σ d_out over the rows, each value times the normalised `norm.x` if that is present.
template <class T, class V>
void add_columns(T, V, const Device& device, const ConstMatrix& grad, const LayerNormArgs& norm,
                 float* partials, float* out, bool accumulate) {
  if (out == nullptr) return;
  const auto d_out = view_of<const T>(grad);
  const auto x = view_of<const float>(norm.x);
  const auto statistics = view_of<const RowStatistics>(norm.statistics, grad.rows);
  const Matrix strips{partials, DType::f32, ceil_div(grad.rows, strip_rows), grad.cols, grad.cols};
  const auto sums = view_of<float>(strips);
  for_values<V>(
      device, "Sheaf::Affine::sum_columns", strips.rows, strips.cols, KOKKOS_LAMBDA(Index strip, Index col) {
        const Index end = Kokkos::min((strip + 1) * strip_rows, rows_of(d_out));
        V sum{};
        // A branch inside the loop would keep its loads from overlapping.
        if (!x.data()) {
          SHEAF_UNROLL(8)
          for (Index row = strip * strip_rows; row < end; ++row) sum += load<V>(d_out, row, col);
        } else {
          SHEAF_UNROLL(4)
          for (Index row = strip * strip_rows; row < end; ++row) {
            const RowStatistics own = statistics(row);
            sum += load<V>(d_out, row, col) * ((load<V>(x, row, col) - own.mean) * own.scale);
          }
        }
        store(sums, strip, col, sum);
      });
  sum_rows(device, strips, out, accumulate);
}

/// scale × x + bias + addend.
struct Terms {
  float scale;
  ConstMatrix x;
  ConstMatrix bias;
  ConstMatrix addend;
};

template <class X, class T, class V>
void add_terms(const Device& device, const Terms& terms, const UsedRows& used, const Matrix& result) {
  const auto x = view_of<const X>(terms.x);
  const auto bias = view_of<const float>(terms.bias);
  const auto addend = view_of<const T>(terms.addend);
  const auto piece_of_row = view_of(used.piece_of_row, used.count);
  const auto out = view_of<T>(result);
  const float scale = terms.scale;
  for_values<V>(
      device, "Sheaf::Affine::add", result.rows, result.cols, KOKKOS_LAMBDA(Index row, Index col) {
        V value = load<V>(x, row, col) * scale;
        if (bias.data()) value += load<V>(bias, 0, col);
        if (addend.data()) value += load<V>(addend, row, col);
        const bool is_used = row < used.count && (!piece_of_row.data() || piece_of_row(row) >= 0);
        store(out, row, col, is_used ? value : V{});
      });
}

void add(const Device& device, const Terms& terms, const UsedRows& used, const Matrix& out) {
  with_values(out.type, holds_packets({terms.x, terms.bias, terms.addend, out}), [&]<class T, class V>(T, V) {
    (terms.x.type == DType::f32 ? add_terms<float, T, V> : add_terms<T, T, V>)(device, terms, used, out);
  });
}

template <class T, class V>
SHEAF_INLINE void store_in_two(const View2<T>& value, const View2<T>& rest, Index row, Index col,
                               const V& exact) {
  store(value, row, col, exact);
  if (rest.data()) store(rest, row, col, exact - load<V>(value, row, col));
}

template <class T, class V>
void split(T, V, const Device& device, const View2<const float>& exact, const Rounded& out) {
  const auto value = view_of<T>(out.value);
  const auto rest = view_of<T>(out.rest);
  for_values<V>(
      device, "Sheaf::Affine::round", rows_of(exact), cols_of(exact),
      KOKKOS_LAMBDA(Index row, Index col) { store_in_two(value, rest, row, col, load<V>(exact, row, col)); });
}

SHEAF_INLINE float erf_of(float x) { return Kokkos::erf(x); }

SHEAF_INLINE Packet erf_of(Packet x) {
  for (int i = 0; i < packet_size; ++i) x[i] = erf_of(x[i]);
  return x;
}

template <class V>
SHEAF_INLINE Distribution<V> distribution(Gelu kind, const V& x) {
  if (kind == Gelu::erf) return {0.5F + 0.5F * erf_of(x * 0.70710678F), 0.39894228F * exp_of(-0.5F * x * x)};
  return TanhDistribution::at(x, sigmoid(TanhDistribution::logit(x)));
}

template <class T, class V>
void activate(T, V, const Device& device, Gelu kind, const View2<const float>& sums,
              const View1<const float>& bias, Index used, const Matrix& input, const Rounded& out) {
  const auto in = view_of<T>(input);
  const auto value = view_of<T>(out.value);
  const auto rest = view_of<T>(out.rest);
  for_values<V>(
      device, "Sheaf::Affine::gelu", input.rows, input.cols, KOKKOS_LAMBDA(Index row, Index col) {
        const V x = row < used ? load<V>(sums, row, col) + load<V>(bias, col) : V{};
        store(in, row, col, x);
        store_in_two(value, rest, row, col, x * distribution(kind, x).below);
      });
}

template <class V, class T>
void activate_backward(const Device& device, Gelu kind, const View2<const T>& in, const View2<T>& grad) {
  for_values<V>(
      device, "Sheaf::Affine::gelu_backward", rows_of(in), cols_of(in), KOKKOS_LAMBDA(Index row, Index col) {
        const V x = load<V>(in, row, col);
        const Distribution<V> at = distribution(kind, x);
        store(grad, row, col, load<V>(grad, row, col) * (at.below + x * at.density));
      });
}

/// The mean of `term(col)` over a row.
template <class V, class Term>
SHEAF_INLINE float row_mean(const VectorLoops& loops, Index size, Term term) {
  return loops.sum<V, 4>(size, term) / static_cast<float>(size);
}

template <class T, class V>
void norm_forward(T, V, const Device& device, const LayerNormArgs& args, const Matrix& result) {
  const Index size = args.x.cols;
  const auto x = view_of<const float>(args.x);
  const auto weight = view_of(args.weight, size);
  const auto bias = view_of(args.bias, size);
  const auto statistics = view_of(args.statistics, args.x.rows);
  const auto out = view_of<T>(result);
  const float eps = args.eps;
  for_items(
      device, "Sheaf::Affine::norm", args.x.rows, lanes_for(size / width_of<V>),
      KOKKOS_LAMBDA(const VectorLoops& loops, Index row) {
        const float mean = row_mean<V>(loops, size, [&](int c) { return load<V>(x, row, c); });
        const auto centred = [&](int c) { return load<V>(x, row, c) - mean; };
        const float scale =
            Kokkos::rsqrt(row_mean<V>(loops, size, [&](int c) { return centred(c) * centred(c); }) + eps);
        loops.once([&] { statistics(row) = {mean, scale}; });
        loops.each<V>(size, [&](int c) {
          store(out, row, c, centred(c) * scale * load<V>(weight, c) + load<V>(bias, c));
        });
      });
}

template <class T, class V>
void norm_backward(T, V, const Device& device, const LayerNormArgs& args, const LayerNormGrads& grads) {
  const Index size = args.x.cols;
  const auto x = view_of<const float>(args.x);
  const auto weight = view_of(args.weight, size);
  const auto statistics = view_of<const RowStatistics>(args.statistics, args.x.rows);
  const auto d_out = view_of<const T>(grads.out);
  const auto d_x = view_of<T>(grads.x);
  const bool add = grads.add_to_x;
  for_items(
      device, "Sheaf::Affine::norm_backward", args.x.rows, lanes_for(size / width_of<V>),
      KOKKOS_LAMBDA(const VectorLoops& loops, Index row) {
        const RowStatistics own = statistics(row);
        const auto normed = [&](int c) { return (load<V>(x, row, c) - own.mean) * own.scale; };
        const auto d_normed = [&](int c) { return load<V>(d_out, row, c) * load<V>(weight, c); };
        const float shift = row_mean<V>(loops, size, d_normed);
        const float pull = row_mean<V>(loops, size, [&](int c) { return d_normed(c) * normed(c); });
        loops.each<V>(size, [&](int c) {
          const V before = add ? load<V>(d_x, row, c) : V{};
          store(d_x, row, c, before + (d_normed(c) - shift - normed(c) * pull) * own.scale);
        });
      });
}

}  // namespace

void round_in_two(const Device& device, const ConstMatrix& exact, const Rounded& out) {
  with_values(out.value.type, holds_packets({exact, out.value, out.rest}),
              [&](auto t, auto v) { split(t, v, device, view_of<const float>(exact), out); });
}

void add_bias(const Device& device, const ConstMatrix& x, const float* bias, const ConstMatrix& addend,
              const UsedRows& used, const Matrix& out) {
  add(device, {1, x, {bias, DType::f32, 1, out.cols, out.cols}, addend}, used, out);
}

void add_scaled(const Device& device, float scale, const ConstMatrix& x, const ConstMatrix& addend,
                const Matrix& out) {
  add(device, {scale, x, {}, addend}, out.rows, out);
}

Index bias_partials(Index rows, Index cols) { return ceil_div(rows, strip_rows) * cols; }

void bias_gradient(const Device& device, const ConstMatrix& d_out, float* partials, float* d_bias,
                   bool accumulate) {
  with_values(d_out.type, holds_packets({d_out}),
              [&](auto t, auto v) { add_columns(t, v, device, d_out, {}, partials, d_bias, accumulate); });
}

void add_bias_gelu(const Device& device, Gelu kind, const ConstMatrix& sums, const float* bias, Index used,
                   const Matrix& x, const Rounded& out) {
  with_values(x.type, holds_packets({sums, x, out.value, out.rest}), [&](auto t, auto v) {
    activate(t, v, device, kind, view_of<const float>(sums), view_of(bias, x.cols), used, x, out);
  });
}

void gelu_backward(const Device& device, Gelu kind, const ConstMatrix& x, const Matrix& grad) {
  with_values(x.type, holds_packets({x, grad}), [&]<class T, class V>(T, V) {
    activate_backward<V>(device, kind, view_of<const T>(x), view_of<T>(grad));
  });
}

void layer_norm(const Device& device, const LayerNormArgs& args, const Matrix& out) {
  with_values(out.type, holds_packets({args.x, out}),
              [&](auto t, auto v) { norm_forward(t, v, device, args, out); });
}

void layer_norm_backward(const Device& device, const LayerNormArgs& args, const LayerNormGrads& grads) {
  with_values(grads.out.type, holds_packets({args.x, grads.out, grads.x}), [&](auto t, auto v) {
    add_columns(t, v, device, grads.out, args, grads.partials, grads.weight, true);
    norm_backward(t, v, device, args, grads);
  });
  bias_gradient(device, grads.out, grads.partials, grads.bias);
}

}  // namespace sheaf
