#include "cuda/backend.hpp"

#include "cuda/linear/fused.hpp"
#include "cuda/operation.hpp"
#include "cuda/planner.hpp"
#include "cuda/stream.hpp"
#include "portable/backend.hpp"

namespace sheaf {
namespace cuda {
namespace {

/// What the CUDA runtime and cuBLAS give to either backend.
template <class Base>
class OnCuda : public Base {
 public:
  using Base::Base;

  Hardware hardware() const override {
    int ordinal = 0;
    cudaDeviceProp gpu{};
    check(cudaGetDevice(&ordinal), "finding the GPU");
    check(cudaGetDeviceProperties(&gpu, ordinal), "describing the GPU");
    return {gpu.name, static_cast<Index>(gpu.totalGlobalMem), gpu.major >= 8};
  }

  void multiply(const Gemm& product) override { runtime().cublas.multiply(product); }

  std::unique_ptr<Marker> marker() override { return make_marker(context_); }

  bool can_capture() const override { return true; }

  std::unique_ptr<Graph> capture(const std::function<void()>& enqueue) override {
    this->device().finish_messages();
    return cuda::capture(context_, [&] {
      enqueue();
      this->device().finish_messages();
    });
  }

 protected:
  /// Made on demand, since a backend that only stands in for operations needs no cuBLAS.
  Runtime& runtime() {
    if (!runtime_) runtime_ = std::make_unique<Runtime>(this->device(), context_);
    return *runtime_;
  }

  Context context_ = context_of(this->device());

 private:
  std::unique_ptr<Runtime> runtime_;
};

class CudaBackend final : public OnCuda<Planner<CudaBackend>> {
 public:
  CudaBackend(const Device& device, const Context& context)
      : OnCuda(device, context), counter_(device.allocate("Cuda::tile_counter", sizeof(std::int32_t))) {
    context_ = context;
  }

  auto make(const auto& shape, const Plan& plan) { return make_operation(runtime(), shape, plan); }

  auto mx_products(const LinearShape& /*shape*/) {
    return [&cublas = runtime().cublas](const mx::Gemm& product, void* /*scratch*/) {
      cublas.multiply(product);
    };
  }

  auto mx_products(const ExpertsShape& shape) const {
    return [context = context_for(context_, shape)](const mx::Gemm& product, void* scratch) {
      experts::multiply_grouped(context, product, scratch);
    };
  }

  Hardware hardware() const override {
    Hardware hardware = OnCuda::hardware();
    hardware.fp8 = context_.has_fp8();
    return hardware;
  }

  bool multiply_fused(const Gemm& gemm, const Epilogue& epilogue) override {
    return cuda::multiply_fused(context_, gemm, epilogue, static_cast<std::int32_t*>(counter_.get()));
  }

  void hold_in_fp8(const Matrix& weight, void* codes) override {
    fp8::quantize(context_, weight, {fp8::held(weight, codes)});
  }

 private:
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

std::unique_ptr<Backend> make_portable_on_cuda(const Device& device) {
  if (device.is_absent()) return make_portable_backend(device);
  return std::make_unique<cuda::OnCuda<PortableBackend>>(device);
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
