#include "portable/backend.hpp"
#include <map>
#include "backend/projection.hpp"
#include "cuda/planner.hpp"

namespace sheaf {
namespace {

using cuda::Plan;
using cuda::Planned;

[[noreturn]] void cannot_run() { fail("a backend for a GPU that is not here can only be planned for"); }

/// Kokkos kernels size their scratch by the device's threads. A host build counts a team of 1,024 of them as
/// one thread.
const Device& absent(const GpuModel& gpu) {
  const Index threads = Index{gpu.multiprocessors} * 2048;
  static std::map<Index, Device> devices;
  return devices.try_emplace(threads, DeviceInfo{true, Device::is_host() ? threads / 1024 : threads})
      .first->second;
}

struct SizedAttention final : Planned<Attention> {
  using Planned::Planned;
  void forward(const AttentionArgs&) override { cannot_run(); }
  void backward(const AttentionArgs&, const AttentionGrads&) override { cannot_run(); }
};

struct SizedMixer final : Planned<DeltaMixer> {
  using Planned::Planned;
  void forward(const DeltaArgs&) override { cannot_run(); }
  void backward(const DeltaArgs&, const DeltaGrads&) override { cannot_run(); }
};

struct SizedExperts final : Planned<Experts> {
  using Planned::Planned;
  Index slot_alignment() const override { return cuda::experts::slot_alignment(plan_.path); }
  Index pooled_bytes() const override { return plan_.pooled_bytes; }
  void forward(const ExpertsArgs&) override { cannot_run(); }
  void backward(const ExpertsArgs&, const ExpertsGrads&) override { cannot_run(); }
};

struct SizedHead final : Planned<Head> {
  using Planned::Planned;
  void forward(const HeadArgs&) override { cannot_run(); }
  void forward_backward(const HeadArgs&, const HeadGrads&) override { cannot_run(); }
};

struct SizedLinear final : Planned<Fp8Linear> {
  using Planned::Planned;
  void forward(const LinearArgs&, const Matrix&, const Matrix&) override { cannot_run(); }
  void backward(const LinearArgs&, const LinearGrads&) override { cannot_run(); }
  void repeat_gemm(const LinearArgs&, const Matrix&) override { cannot_run(); }
};

class ProjectedCuda final : public cuda::Planner<ProjectedCuda> {
 public:
  explicit ProjectedCuda(const GpuModel& gpu)
      : Planner(absent(gpu), cuda::Gpu::with_current_libraries(gpu.compute_capability, gpu.multiprocessors)),
        hardware_{gpu.name, gpu.memory_bytes, true, cuda::Gpu{gpu.compute_capability}.has_fp8()} {}

  Hardware hardware() const override { return hardware_; }
  void multiply(const Gemm&) override { cannot_run(); }
  std::unique_ptr<Marker> marker() override { cannot_run(); }

  static auto make(const AttentionShape&, const Plan& plan) { return std::make_unique<SizedAttention>(plan); }
  static auto make(const DeltaShape&, const Plan& plan) { return std::make_unique<SizedMixer>(plan); }
  static auto make(const ExpertsShape&, const Plan& plan) { return std::make_unique<SizedExperts>(plan); }
  static auto make(const HeadShape&, const Plan& plan) { return std::make_unique<SizedHead>(plan); }
  static auto make(const LinearShape&, const Plan& plan) { return std::make_unique<SizedLinear>(plan); }

  static auto mx_products(const auto& /*shape*/) {
    return [](const mx::Gemm&, void*) { cannot_run(); };
  }

 private:
  Hardware hardware_;
};

class ProjectedPortable final : public PortableBackend {
 public:
  explicit ProjectedPortable(GpuModel gpu) : PortableBackend(absent(gpu)), gpu_(std::move(gpu)) {}

  Hardware hardware() const override { return {gpu_.name, gpu_.memory_bytes, true}; }

 private:
  GpuModel gpu_;
};

}  // namespace

std::unique_ptr<Backend> project_backend(const std::string& name, const GpuModel& gpu) {
  const bool has_cuda = gpu.compute_capability >= 90;
  if (has_cuda && (name == "cuda" || name == "auto")) return std::make_unique<ProjectedCuda>(gpu);
  if (name == "portable" || name == "auto") return std::make_unique<ProjectedPortable>(gpu);
  reject_input("{} has no backend '{}'; set `backend` to one of: auto, {}portable", gpu.name, name,
               has_cuda ? "cuda, " : "");
}

}  // namespace sheaf
