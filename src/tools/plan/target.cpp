#include "tools/plan/target.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>

#include "backend/projection.hpp"
#include "backend/registry.hpp"
#include "core/error.hpp"

namespace sheaf {
namespace {

constexpr Index mebibyte = Index{1} << 20;

struct KnownGpu {
  std::string_view key;
  GpuModel model;
};

/// The memory is what the driver leaves to programs, a little less than the vendor's tool shows.
/// A speed is the ratio of the vendors' peaks in bf16, except that Blackwell's is a guess.
std::array<KnownGpu, 6> known_gpus() {
  return {{{"h100", {"an H100", 81079 * mebibyte, 90, 132}},
           {"h200", {"an H200", 143000 * mebibyte, 90, 132}},
           {"gb300", {"a GB300", 283000 * mebibyte, 103, 152, 1.8}},
           {"a100", {"an A100", 81000 * mebibyte, 80, 108, 0.32}},
           {"mi250x", {"one die of an MI250X", 65500 * mebibyte, 0, 110, 0.19}},
           {"mi300x", {"an MI300X", 196000 * mebibyte, 0, 304, 1.3}}}};
}

GpuModel find_gpu(const std::string& given) {
  std::string key = given;
  for (char& c : key) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  for (const KnownGpu& gpu : known_gpus()) {
    if (gpu.key == key) return gpu.model;
  }
  double size = 0;
  const char* const end = key.data() + key.size();
  const std::string_view unit(std::from_chars(key.data(), end, size).ptr, end);
  const double bytes = size * (unit == "gib" ? 0x1p30 : unit == "mib" ? 0x1p20 : unit == "gb" ? 1e9 : 0);
  if (!(bytes >= 0x1p20 && bytes <= 0x1p50))
    reject_input("--gpu: '{}' is neither one of {}, nor a size such as 40GiB or 96GB", given, gpu_names());
  GpuModel gpu = known_gpus().front().model;
  gpu.name += " with " + given;
  gpu.memory_bytes = static_cast<Index>(bytes);
  return gpu;
}

}  // namespace

std::string gpu_names() {
  std::string names;
  for (const KnownGpu& gpu : known_gpus()) names += fmt::format("{}{}", names.empty() ? "" : ", ", gpu.key);
  return names;
}

Target::Target(const Deck& deck, const std::string& gpu) {
  if (!gpu.empty()) {
    const GpuModel model = find_gpu(gpu);
    backend_ = project_backend(deck.backend, model);
    memory_bytes_ = model.memory_bytes;
    speed_ = model.speed;
    return;
  }
  std::string missing = missing_hardware();
  if (Device::is_host() && (deck.backend == "cuda" || deck.needs_fp8_hardware()))
    missing = "this deck needs an NVIDIA GPU, and this build is for CPUs";
  if (!missing.empty()) reject_input("{}. To plan for another machine, give --gpu: {}", missing, gpu_names());
  device_ = std::make_unique<Device>();
  backend_ = make_backend(deck.backend, *device_);
  memory_bytes_ = backend_->hardware().memory_bytes;
}

/// Measured on one H100; see docs/planning.md.
Index Target::runtime_bytes() const { return is_gpu(backend_->device()) ? 580 * mebibyte : 0; }

/// As an H100 and two cores run `slice` and `small`.
double Target::flop_rate() const {
  const Device& device = backend_->device();
  if (!is_gpu(device)) return 0.25e12 * static_cast<double>(device.concurrency());
  return speed_ * (backend_->name() == "cuda" ? 470e12 : 210e12);
}

}  // namespace sheaf
