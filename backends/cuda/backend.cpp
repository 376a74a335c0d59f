#include "cuda/backend.hpp"

#include "cuda/attention/attention.hpp"
#include "cuda/blackwell/operations.hpp"
#include "cuda/delta/delta.hpp"
#include "cuda/experts/experts.hpp"
#include "cuda/fp8/head/head.hpp"
#include "cuda/fp8/linear.hpp"
#include "cuda/head/head.hpp"
#include "cuda/paths.hpp"
#include "cuda/product.hpp"
#include "cuda/stream.hpp"
#include "kernels/chunked_head.hpp"

namespace sheaf {
namespace cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  CudaBackend(const Device& device, const Platform& platform)
      : Backend(device), context_(context_of(device)), platform_(platform), products_(device, context_) {}

  std::string name() const override { return "cuda"; }

  Hardware hardware() const override {
    int ordinal = 0;
    cudaDeviceProp gpu{};
    check(cudaGetDevice(&ordinal), "finding the GPU");
    check(cudaGetDeviceProperties(&gpu, ordinal), "describing the GPU");
    return {gpu.name, static_cast<Index>(gpu.totalGlobalMem), context_.compute_capability >= 80,
            fp8::is_available(context_)};
  }

  void multiply(const Product& product) override { products_.multiply(product); }

  Offer<Attention> attention(const AttentionShape& shape) override {
    const AttentionPath path = path_for(platform_, shape);
    if (path == AttentionPath::cudnn) return blackwell::make_attention(context_, shape);
    return make_attention(context_, shape, {.cudnn_forward = path == AttentionPath::cudnn_forward});
  }

  Offer<DeltaMixer> delta_mixer(const DeltaShape& shape) override {
    return make_delta_mixer(context_, shape);
  }

  Offer<Experts> experts(const ExpertsShape& shape) override {
    const ExpertsPath path = path_for(platform_, shape);
    if (path == ExpertsPath::grouped) return blackwell::make_experts(device(), context_, shape);
    return make_experts(context_, shape, {best_instruction(context_), path == ExpertsPath::fused_fp8});
  }

  Offer<Head> head(const HeadShape& shape) override {
    const HeadPath path = path_for(platform_, shape);
    if (path == HeadPath::chunked) return {make_chunked_head(*this, shape), {}};
    if (path == HeadPath::chunked_fp8) return blackwell::make_fp8_head(device(), context_, products_, shape);
    const auto make = path == HeadPath::fused_fp8 ? fp8::make_head : make_head;
    return make(context_, products_, shape, {best_instruction(context_)});
  }

  Offer<Fp8Linear> fp8_linear(const LinearShape& shape) override {
    if (!fp8::gains(shape.rows, shape.inputs, shape.outputs, fp8::linear_break_even)) {
      return {nullptr, "it is too small to gain"};
    }
    return fp8::make_linear(context_, products_, shape);
  }

  std::unique_ptr<Marker> marker() override { return make_marker(context_); }

  bool can_capture() const override { return true; }

  std::unique_ptr<Graph> capture(const std::function<void()>& enqueue) override {
    return cuda::capture(context_, enqueue);
  }

 private:
  Context context_;
  Platform platform_;
  Products products_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Device& device, const Platform& platform) {
  return std::make_unique<CudaBackend>(device, platform);
}

}  // namespace cuda

std::unique_ptr<Backend> make_cuda_backend(const Device& device) {
  const int gpu = cuda::context_of(device).compute_capability;
  return cuda::make_backend(
      device, {gpu, cuda::attention::Cudnn::version(), cuda::blackwell::has_grouped_kernels(gpu)});
}

std::unique_ptr<Backend> make_cuda_fallback(const Device& device) {
  const int gpu = cuda::context_of(device).compute_capability;
  return gpu == 90 ? nullptr : cuda::make_backend(device, {.compute_capability = gpu});
}

std::string missing_cuda_device() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) return {};
  return std::string("this build needs an NVIDIA GPU: ") + cudaGetErrorString(status);
}

}  // namespace sheaf
