#include "hip/backend.hpp"

#include <fmt/format.h>

#include "backend/versions.hpp"
#include "cuda/backend.hpp"
#include "cuda/stream.hpp"
#include "hip/blas.hpp"
#include "portable/backend.hpp"

namespace sheaf {
namespace {

class OnHip final : public PortableBackend {
 public:
  OnHip(const Device& device, HipPaths paths) : PortableBackend(device), paths_(paths) {}

  Hardware hardware() const override {
    int ordinal = 0;
    hipDeviceProp_t gpu{};
    cuda::check(hipGetDevice(&ordinal), "finding the GPU");
    cuda::check(hipGetDeviceProperties(&gpu, ordinal), "describing the GPU");
    std::string name = gpu.name;
    for (const auto& [is_on, path] : {std::pair{paths_.blas, "hipBLASLt"},
                                      {paths_.matrix_cores, "matrix cores"},
                                      {paths_.graphs, "graphs"}}) {
      if (!is_on) name += fmt::format(", without {} after a failed self-test", path);
    }
    return {name, static_cast<Index>(gpu.totalGlobalMem), paths_.blas || paths_.matrix_cores, false,
            !(paths_.blas && paths_.matrix_cores && paths_.graphs)};
  }

  void multiply(const Gemm& product) override {
    if (paths_.blas && !blas_) blas_.emplace(device(), context_.stream);
    if (!blas_ || !blas_->multiply(product)) multiply_tiled(device(), tile_math(product.a.type), product);
  }

  std::unique_ptr<Marker> marker() override { return cuda::make_marker(context_); }

  bool can_capture() const override { return paths_.graphs; }

  std::unique_ptr<Graph> capture(const std::function<void()>& enqueue) override {
    return cuda::capture(context_, enqueue);
  }

 private:
  TileMath tile_math(DType type) const override {
    return {.rounds = paths_.matrix_cores && type == DType::bf16};
  }

  HipPaths paths_;
  cuda::Context context_ = cuda::context_of(device());
  std::optional<hip::Blas> blas_;
};

}  // namespace

std::unique_ptr<Backend> make_portable_on_hip(const Device& device, HipPaths paths) {
  return std::make_unique<OnHip>(device, paths);
}

std::string missing_hip_device() {
  int count = 0;
  const hipError_t status = hipGetDeviceCount(&count);
  if (status == hipSuccess && count > 0) return {};
  return std::string("this build needs an AMD GPU: ") + hipGetErrorString(status);
}

std::vector<Version> hip_versions() {
  return {{"HIP", fmt::format("{}.{}", HIP_VERSION_MAJOR, HIP_VERSION_MINOR)},
          {"hipBLASLt", fmt::format("{}.{}", HIPBLASLT_VERSION_MAJOR, HIPBLASLT_VERSION_MINOR)}};
}

}  // namespace sheaf
