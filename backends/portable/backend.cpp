#include "portable/backend.hpp"

#include <KokkosKernels_config.h>

#include <Kokkos_Macros.hpp>
#include <chrono>

#include "backend/versions.hpp"
#include "kernels/chunked_head.hpp"
#include "portable/gemm.hpp"
#include "portable/host_memory.hpp"
#include "portable/mx_emulation.hpp"

namespace sheaf {
namespace {

class ClockMarker final : public Marker {
 public:
  explicit ClockMarker(const Device& device) : device_(device) {}

  void record() override { time_ = Clock::now(); }

  void wait() override {
    if (Device::is_host()) return;  // its kernels have finished when they return
    device_.fence();
    time_ = Clock::now();
  }

  bool is_timed_by_device() const override { return false; }

  double seconds_since(const Marker& earlier) const override {
    return std::chrono::duration<double>(time_ - dynamic_cast<const ClockMarker&>(earlier).time_).count();
  }

 private:
  using Clock = std::chrono::steady_clock;

  const Device& device_;
  Clock::time_point time_;
};

}  // namespace

Hardware PortableBackend::hardware() const {
  if (!Device::is_host()) return {Device::description()};
  const Index threads = device().concurrency();
  return {std::to_string(threads) + (threads == 1 ? " CPU thread" : " CPU threads"), host_memory_bytes()};
}

void PortableBackend::multiply(const Gemm& product) {
  if (!try_blas_gemm(device(), product)) multiply_tiled(device(), {}, product);
}

Offer<Attention> PortableBackend::attention(const AttentionShape& shape) {
  return {make_tiled_attention(device(), tile_math(shape.type), shape)};
}

Offer<DeltaMixer> PortableBackend::delta_mixer(const DeltaShape& shape) {
  return {make_tiled_delta_mixer(device(), tile_math(shape.type), shape)};
}

Offer<Experts> PortableBackend::experts(const ExpertsShape& shape) {
  Offer<Experts> emulated = mx::make_experts(device(), emulate_mx(*this, tile_math(shape.type)), shape);
  if (emulated.operation) return emulated;
  return {make_tiled_experts(device(), tile_math(shape.type), shape)};
}

Offer<Fp8Linear> PortableBackend::fp8_linear(const LinearShape& shape) {
  return mx::make_linear(device(), emulate_mx(*this, tile_math(DType::bf16)), shape);
}

Offer<Head> PortableBackend::head(const HeadShape& shape) { return {make_chunked_head(*this, shape)}; }

std::unique_ptr<Marker> PortableBackend::marker() { return std::make_unique<ClockMarker>(device()); }

std::unique_ptr<Backend> make_portable_backend(const Device& device) {
  return std::make_unique<PortableBackend>(device);
}

std::vector<Version> portable_versions() {
  return {{"Kokkos", dotted_version(KOKKOS_VERSION)},
          {"Kokkos Kernels", dotted_version(KOKKOSKERNELS_VERSION)}};
}

}  // namespace sheaf
