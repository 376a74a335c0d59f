#include "cuda/backend.hpp"

#include "cuda/linear/adapted.hpp"
#include "cuda/operation.hpp"
#include "cuda/planner.hpp"
#include "cuda/stream.hpp"

namespace sheaf {
namespace cuda {
namespace {

class CudaBackend final : public Planner<CudaBackend> {
 public:
  CudaBackend(const Device& device, const Context& context)
      : Planner(device, context),
        runtime_{device, context},
        counter_(device.allocate("Cuda::tile_counter", sizeof(std::int32_t))) {}

  auto make(const auto& shape, const Plan& plan) { return make_operation(runtime_, shape, plan); }

  Hardware hardware() const override {
    int ordinal = 0;
    cudaDeviceProp gpu{};
    check(cudaGetDevice(&ordinal), "finding the GPU");
    check(cudaGetDeviceProperties(&gpu, ordinal), "describing the GPU");
    return {gpu.name, static_cast<Index>(gpu.totalGlobalMem), gpu_.compute_capability >= 80, gpu_.has_fp8()};
  }

  void multiply(const Gemm& product) override { runtime_.cublas.multiply(product); }

  bool multiply_both(const Gemm& wide, const Gemm& thin) override {
    return cuda::multiply_both(runtime_.context, wide, thin, static_cast<std::int32_t*>(counter_.get()));
  }

  void hold_in_fp8(const Matrix& weight, void* codes) override {
    fp8::quantize(runtime_.context, weight, {fp8::held(weight, codes)});
  }

  std::unique_ptr<Marker> marker() override { return make_marker(runtime_.context); }

  bool can_capture() const override { return true; }

  std::unique_ptr<Graph> capture(const std::function<void()>& enqueue) override {
    device().finish_messages();
    return cuda::capture(runtime_.context, [&] {
      enqueue();
      device().finish_messages();
    });
  }

 private:
  Runtime runtime_;
  Device::Block counter_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Device& device, const Context& context) {
  return std::make_unique<CudaBackend>(device, context);
}

}  // namespace cuda

std::unique_ptr<Backend> make_cuda_backend(const Device& device) {
  return cuda::make_backend(device, cuda::context_of(device));
}

std::unique_ptr<Backend> make_cuda_fallback(const Device& device) {
  cuda::Context context = cuda::context_of(device);
  context.cudnn_version = context.cutlass_target = 0;
  return context.has_wgmma() ? nullptr : cuda::make_backend(device, context);
}

std::string missing_cuda_device() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) return {};
  return std::string("this build needs an NVIDIA GPU: ") + cudaGetErrorString(status);
}

}  // namespace sheaf
