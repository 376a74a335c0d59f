#include "kernels/muon.hpp"

#include "kernels/launch.hpp"

namespace sheaf {
namespace {

template <class T>
void divide(const Device& device, View2<const float> x, UnmanagedView<const double> squares, float eps,
            View2<T> out) {
  for_values<float>(
      device, "Sheaf::Muon::normalize", rows_of(x), cols_of(x), KOKKOS_LAMBDA(Index row, Index col) {
        store(out, row, col, x(row, col) / Kokkos::fmax(Kokkos::sqrt(static_cast<float>(squares())), eps));
      });
}

template <class T>
void polynomial(const Device& device, Quadratic factors, View2<const T> x, View2<const float> square,
                View2<T> out) {
  for_values<float>(
      device, "Sheaf::Muon::polynomial", rows_of(x), cols_of(x), KOKKOS_LAMBDA(Index row, Index col) {
        store(out, row, col,
              (row == col ? factors.constant : 0.0F) + factors.linear * load<float>(x, row, col) +
                  factors.square * square(row, col));
      });
}

template <class T>
void update(T, const Device& device, UnmanagedView<const StepTotals> totals, float rate_scale,
            float weight_decay, View1<const float> direction, const MasterWeights& weights) {
  constexpr bool split = dtype_of<T> == DType::bf16;
  const auto values = view_of<T>(weights.value);
  const auto remainders = view_of(weights.remainder, weights.value.cols);
  for_each(
      device, "Sheaf::Muon::descend", weights.value.cols, KOKKOS_LAMBDA(Index i) {
        if (totals().applied == 0) return;
        std::int16_t remainder = split ? remainders(i) : std::int16_t{0};
        const float w = join_master(values(0, i), remainder);
        split_master(w - totals().learning_rate * rate_scale * (direction(i) + weight_decay * w),
                     values(0, i), remainder);
        if (split) remainders(i) = remainder;
      });
}

template <class Moment>
void direct(const Device& device, UnmanagedView<const StepTotals> totals, float beta, View1<float> gradients,
            View2<Moment> momenta, ShardStretch stretch) {
  for_each(
      device, "Sheaf::Muon::direction", stretch.range.count, KOKKOS_LAMBDA(Index item) {
        if (totals().applied == 0) return;
        const Index i = stretch.range.first + item;
        const float share = (1 - beta) * gradients(i) * totals().gradient_scale;
        const float momentum = beta * static_cast<float>(momenta(0, i)) + share;
        store_moment(momenta(0, i), momentum, stretch.tensor.fork(totals().updates).bits(stretch.element(i)));
        gradients(i) = beta * momentum + share;
      });
}

}  // namespace

void nesterov_direction(const Device& device, const StepTotals* totals, float beta, float* gradient,
                        const Matrix& momentum, const ShardStretch& stretch) {
  with_scalar(momentum.type, [&]<class Moment>(Moment) {
    direct(device, view_of(totals), beta, view_of(gradient, momentum.cols), view_of<Moment>(momentum),
           stretch);
  });
}

void divide_by_norm(const Device& device, const ConstMatrix& x, const double* squares, float eps,
                    const Matrix& out) {
  with_scalar(out.type, [&]<class T>(T) {
    divide(device, view_of<const float>(x), view_of(squares), eps, view_of<T>(out));
  });
}

void matrix_polynomial(const Device& device, const Quadratic& factors, const ConstMatrix& x,
                       const ConstMatrix& square, const Matrix& out) {
  with_scalar(out.type, [&]<class T>(T) {
    polynomial(device, factors, view_of<const T>(x), view_of<const float>(square), view_of<T>(out));
  });
}

void descend(const Device& device, const StepTotals* totals, float rate_scale, float weight_decay,
             const float* direction, const MasterWeights& weights) {
  with_scalar(weights.value.type, [&](auto t) {
    update(t, device, view_of(totals), rate_scale, weight_decay, view_of(direction, weights.value.cols),
           weights);
  });
}

}  // namespace sheaf
