#include "cpu/versions.hpp"

#include <fmt/core.h>
#include <oneapi/dnnl/dnnl.h>

namespace sheaf {

std::vector<Version> cpu_versions() {
  const dnnl_version_t& version = *dnnl_version();
  return {{"oneDNN", fmt::format("{}.{}.{}", version.major, version.minor, version.patch)}};
}

}  // namespace sheaf
