#include "kernels/weights.hpp"

#include "kernels/launch.hpp"

namespace sheaf {
namespace {

/// `source(row, col)` is the master value.
template <class T, class Source>
void assign_as(const Device& device, const char* label, const MasterWeights& weights, const Source& source) {
  const auto value = view_of<T>(weights.value);
  const auto remainder = view_of(weights.remainder, weights.own.count);
  const auto kept = view_of(static_cast<T*>(weights.kept), weights.own.count);
  const IndexRange own = weights.own;
  const Index stride = weights.value.stride;
  for_values<float>(
      device, label, rows_of(value), cols_of(value), KOKKOS_LAMBDA(Index row, Index col) {
        const Index at = row * stride + col;
        std::int16_t low = 0;
        split_master(source(row, col), value(row, col), low);
        if (remainder.data() && own.contains(at)) remainder(at - own.first) = low;
        if (kept.data() && own.contains(at)) kept(at - own.first) = value(row, col);
      });
}

template <class Source>
void assign(const Device& device, const char* label, const MasterWeights& weights, const Source& source) {
  with_scalar(weights.value.type, [&]<class T>(T) { assign_as<T>(device, label, weights, source); });
}

template <class T>
void read_masters(T, const Device& device, const MasterWeights& weights, const View2<float>& out) {
  const auto value = view_of<const T>(weights.value);
  const auto remainder = view_of<const std::int16_t>(weights.remainder, weights.own.count);
  const auto kept = view_of(static_cast<const T*>(weights.kept), weights.own.count);
  const IndexRange own = weights.own;
  const Index stride = weights.value.stride;
  for_values<float>(
      device, "Sheaf::Weights::get", rows_of(value), cols_of(value), KOKKOS_LAMBDA(Index row, Index col) {
        const Index at = row * stride + col;
        if (!own.contains(at)) return;
        out(row, col) = join_master(kept.data() ? kept(at - own.first) : value(row, col),
                                    remainder.data() ? remainder(at - own.first) : std::int16_t{0});
      });
}

}  // namespace

void initialize_weights(const Device& device, const MasterWeights& weights, const Init& init, Random random,
                        Index first, Index stride) {
  assign(
      device, "Sheaf::Weights::initialize", weights, KOKKOS_LAMBDA(Index row, Index col) {
        if (init.kind == Init::Kind::constant) return init.first;
        const Index i = first + row * stride + col;
        const float value = init.first + init.second * (init.kind == Init::Kind::normal ? random.normal(i)
                                                                                        : random.uniform(i));
        return init.kind == Init::Kind::log_of_uniform ? Kokkos::log(value) : value;
      });
}

void set_weights(const Device& device, const MasterWeights& weights, const float* values, Index stride) {
  const ConstMatrix from{values, DType::f32, weights.value.rows, weights.value.cols, stride};
  assign(device, "Sheaf::Weights::set", weights, view_of<const float>(from));
}

void get_weights(const Device& device, const MasterWeights& weights, float* values, Index stride) {
  const Matrix to{values, DType::f32, weights.value.rows, weights.value.cols, stride};
  with_scalar(weights.value.type, [&](auto t) { read_masters(t, device, weights, view_of<float>(to)); });
}

}  // namespace sheaf
