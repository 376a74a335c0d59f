#include "kernels/weights.hpp"

#include "kernels/launch.hpp"

namespace sheaf {
namespace {

/// `source(i)` is the master value of element `i` in dense order.
template <class Source>
void assign(const Device& device, const char* label, const MasterWeights& weights, const Source& source) {
  const Matrix value = weights.value;
  std::int16_t* const remainder = weights.remainder;
  for_values<float>(
      device, label, value.rows, value.cols, KOKKOS_LAMBDA(Index row, Index col) {
        const float master = source(row * value.cols + col);
        const Index at = row * value.stride + col;
        if (value.type == DType::f32) {
          static_cast<float*>(value.data)[at] = master;
          return;
        }
        std::int16_t low = 0;
        split_master(master, static_cast<Bf16*>(value.data)[at], low);
        if (remainder != nullptr) remainder[at] = low;
      });
}

}  // namespace

void initialize_weights(const Device& device, const MasterWeights& weights, const Init& init, Random random) {
  assign(
      device, "Sheaf::Weights::initialize", weights, KOKKOS_LAMBDA(Index i) {
        if (init.kind == Init::Kind::constant) return init.first;
        const float value = init.first + init.second * (init.kind == Init::Kind::normal ? random.normal(i)
                                                                                        : random.uniform(i));
        return init.kind == Init::Kind::log_of_uniform ? Kokkos::log(value) : value;
      });
}

void set_weights(const Device& device, const MasterWeights& weights, const float* dense) {
  assign(device, "Sheaf::Weights::set", weights, KOKKOS_LAMBDA(Index i) { return dense[i]; });
}

void get_weights(const Device& device, const MasterWeights& weights, float* dense) {
  const Matrix value = weights.value;
  const std::int16_t* const remainder = weights.remainder;
  for_values<float>(
      device, "Sheaf::Weights::get", value.rows, value.cols, KOKKOS_LAMBDA(Index row, Index col) {
        const Index at = row * value.stride + col;
        dense[row * value.cols + col] =
            value.type == DType::f32 ? static_cast<const float*>(value.data)[at]
                                     : join_master(static_cast<const Bf16*>(value.data)[at],
                                                   remainder != nullptr ? remainder[at] : std::int16_t{0});
      });
}

}  // namespace sheaf
