#include "kernels/weights.hpp"

#include "kernels/launch.hpp"

namespace sheaf {
namespace {

/// `source(row, col)` is the master value.
template <class Source>
void assign(const Device& device, const char* label, const MasterWeights& weights, const Source& source) {
  const Matrix value = weights.value;
  for_values<float>(
      device, label, value.rows, value.cols, KOKKOS_LAMBDA(Index row, Index col) {
        const float master = source(row, col);
        const Index at = row * value.stride + col;
        if (value.type == DType::f32) {
          static_cast<float*>(value.data)[at] = master;
          return;
        }
        std::int16_t low = 0;
        split_master(master, static_cast<Bf16*>(value.data)[at], low);
        if (weights.remainder != nullptr && weights.own.contains(at))
          weights.remainder[at - weights.own.first] = low;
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
  assign(
      device, "Sheaf::Weights::set", weights,
      KOKKOS_LAMBDA(Index row, Index col) { return values[row * stride + col]; });
}

void get_weights(const Device& device, const MasterWeights& weights, float* values, Index stride) {
  const Matrix value = weights.value;
  for_values<float>(
      device, "Sheaf::Weights::get", value.rows, value.cols, KOKKOS_LAMBDA(Index row, Index col) {
        const Index at = row * value.stride + col;
        if (!weights.own.contains(at)) return;
        const std::int16_t low =
            weights.remainder != nullptr ? weights.remainder[at - weights.own.first] : std::int16_t{0};
        values[row * stride + col] = value.type == DType::f32
                                         ? static_cast<const float*>(value.data)[at]
                                         : join_master(static_cast<const Bf16*>(value.data)[at], low);
      });
}

}  // namespace sheaf
