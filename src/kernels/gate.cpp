#include "kernels/gate.hpp"

#include "kernels/launch.hpp"
#include "kernels/math.hpp"

namespace sheaf {
namespace {

template <class V, class T>
void forward(const Device& device, MatrixOf<const T> x, MatrixOf<const T> gate, MatrixOf<T> out) {
  for_values<V>(
      device, "Sheaf::Gate::forward", x.rows, x.cols, KOKKOS_LAMBDA(Index row, Index col) {
        store(&out(row, col), load<V>(&x(row, col)) * sigmoid(load<V>(&gate(row, col))));
      });
}

template <class V, class T>
void backward(const Device& device, MatrixOf<const T> x, MatrixOf<const T> gate, MatrixOf<T> grad,
              MatrixOf<T> d_gate) {
  for_values<V>(
      device, "Sheaf::Gate::backward", x.rows, x.cols, KOKKOS_LAMBDA(Index row, Index col) {
        const V value = load<V>(&x(row, col));
        const V d_out = load<V>(&grad(row, col));
        const V open = sigmoid(load<V>(&gate(row, col)));
        store(&grad(row, col), d_out * open);
        store(&d_gate(row, col), d_out * value * open * (1.0F - open));
      });
}

}  // namespace

void sigmoid_gate(const Device& device, const Matrix& x, const Matrix& gate, const Matrix& out) {
  with_values(x.type, holds_packets({x, gate, out}), [&]<class T, class V>(T, V) {
    forward<V>(device, x.as<const T>(), gate.as<const T>(), out.as<T>());
  });
}

void sigmoid_gate_backward(const Device& device, const Matrix& x, const Matrix& gate, const Matrix& grad,
                           const Matrix& d_gate) {
  with_values(x.type, holds_packets({x, gate, grad, d_gate}), [&]<class T, class V>(T, V) {
    backward<V>(device, x.as<const T>(), gate.as<const T>(), grad.as<T>(), d_gate.as<T>());
  });
}

}  // namespace sheaf
