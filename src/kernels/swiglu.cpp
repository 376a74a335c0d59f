#include "kernels/swiglu.hpp"

#include "kernels/launch.hpp"
#include "kernels/math.hpp"

namespace sheaf {
namespace {

template <class T, class V>
void forward(T, V, const Device& device, const SwigluArgs& args, const Matrix& result) {
  const auto in = args.gate_up.as<const T>();
  const auto out = result.as<T>();
  const float* const scale = args.scale;
  for_values<V>(
      device, "Sheaf::Swiglu::forward", out.rows, out.cols, KOKKOS_LAMBDA(Index row, Index col) {
        const V gate = load<V>(&in(row, col));
        const V up = load<V>(&in(row, out.cols + col));
        store(&out(row, col), silu(gate) * up * (scale != nullptr ? scale[row] : 1.0F));
      });
}

template <class T, class V>
void backward(T, V, const Device& device, const SwigluArgs& args, const SwigluGrads& grads) {
  const auto in = args.gate_up.as<const T>();
  const auto d_out = grads.out.as<const T>();
  const auto d_in = grads.gate_up.as<T>();
  const float* const scale = args.scale;
  float* const d_scale = grads.scale;
  const int width = static_cast<int>(d_out.cols);
  for_items(
      device, "Sheaf::Swiglu::backward", d_out.rows, lanes_for(width / width_of<V>, 1),
      KOKKOS_LAMBDA(const Lanes& lanes, Index row) {
        const float factor = scale != nullptr ? scale[row] : 1.0F;
        V along{};
        for (int col = lanes.index() * width_of<V>; col < width; col += lanes.count() * width_of<V>) {
          const V gate = load<V>(&in(row, col));
          const V up = load<V>(&in(row, width + col));
          const V grad = load<V>(&d_out(row, col));
          const V open = sigmoid(gate);
          const V d_up = grad * gate * open;
          along += d_up * up;
          store(&d_in(row, col), grad * up * silu_slope(gate, open) * factor);
          store(&d_in(row, width + col), d_up * factor);
        }
        if (d_scale == nullptr) return;
        const float total = lanes.sum(sum_of(along));
        if (lanes.index() == 0) d_scale[row] = total;
      });
}

}  // namespace

void swiglu(const Device& device, const SwigluArgs& args, const Matrix& out) {
  with_values(out.type, holds_packets({args.gate_up, out}),
              [&](auto t, auto v) { forward(t, v, device, args, out); });
}

void swiglu_backward(const Device& device, const SwigluArgs& args, const SwigluGrads& grads) {
  with_values(grads.out.type, holds_packets({args.gate_up, grads.out, grads.gate_up}),
              [&](auto t, auto v) { backward(t, v, device, args, grads); });
}

}  // namespace sheaf
