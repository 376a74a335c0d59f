#include "cuda/backend.hpp"

#include "cuda/attention/attention.hpp"
#include "cuda/delta/delta.hpp"
#include "cuda/experts/experts.hpp"
#include "cuda/fp8/head/head.hpp"
#include "cuda/fp8/linear.hpp"
#include "cuda/head/head.hpp"
#include "cuda/product.hpp"
#include "cuda/stream.hpp"
#include "kernels/chunked_head.hpp"

namespace sheaf {
namespace cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const Device& device)
      : Backend(device), context_(context_of(device)), products_(device, context_) {}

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

  Offer<Attention> attention(const AttentionShape& shape) override { return make_attention(context_, shape); }

  Offer<DeltaMixer> delta_mixer(const DeltaShape& shape) override {
    return make_delta_mixer(context_, shape);
  }

  Offer<Experts> experts(const ExpertsShape& shape) override { return make_experts(context_, shape); }

  Offer<Head> head(const HeadShape& shape) override {
    const bool in_fp8 =
        shape.fp8 && fp8::gains(shape.rows, shape.hidden, shape.vocabulary, fp8::head_break_even);
    Offer<Head> fused =
        (in_fp8 ? fp8::make_head : make_head)(context_, products_, shape, {gemm::best_instruction(context_)});
    return {fused.operation ? std::move(fused.operation) : make_chunked_head(*this, shape), {}};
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
  Products products_;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Backend> make_cuda_backend(const Device& device) {
  return std::make_unique<cuda::CudaBackend>(device);
}

std::string missing_cuda_device() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) return {};
  return std::string("this build needs an NVIDIA GPU: ") + cudaGetErrorString(status);
}

}  // namespace sheaf
