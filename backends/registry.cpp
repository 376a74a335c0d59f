#include "backend/registry.hpp"

#include <fmt/format.h>

#include "core/error.hpp"
#include "portable/backend.hpp"
#ifdef SHEAF_WITH_CPU
#include "cpu/backend.hpp"
#endif
#ifdef SHEAF_WITH_CUDA
#include "cuda/backend.hpp"
#endif

namespace sheaf {
namespace {

struct Entry {
  const char* name;
  std::unique_ptr<Backend> (*make)(const Device&);
};

constexpr Entry entries[] = {
#ifdef SHEAF_WITH_CUDA
    {"cuda", make_cuda_backend},
#endif
#ifdef SHEAF_WITH_CPU
    {"cpu", make_cpu_backend},
#endif
    {"portable", make_portable_backend},
};

}  // namespace

std::vector<std::string> backend_names() {
  std::vector<std::string> names;
  for (const Entry& entry : entries) names.emplace_back(entry.name);
  return names;
}

std::unique_ptr<Backend> make_backend(const std::string& name, const Device& device) {
  for (const Entry& entry : entries) {
    if (name == entry.name || name == "auto") return entry.make(device);
  }
  reject_input("this build has no backend '{}'; set `backend` to one of: auto, {}", name,
               fmt::join(backend_names(), ", "));
}

std::string missing_hardware() {
#ifdef SHEAF_WITH_CUDA
  return missing_cuda_device();
#else
  return {};
#endif
}

}  // namespace sheaf
