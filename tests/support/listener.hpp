#pragma once

#include <Kokkos_Core.hpp>
#include <set>
#include <string>
#include <vector>

namespace sheaf::test {

namespace tools = Kokkos::Tools::Experimental;

/// Hears, through Kokkos Tools, of everything that would make the host wait.
class Listener {
 public:
  static inline std::vector<std::string> waits;
  static inline std::set<std::string> kernels;
  static inline std::set<std::uint32_t> instances;  ///< that the kernels ran on

  Listener() {
    waits.clear();
    kernels.clear();
    instances.clear();
    tools::set_allocate_data_callback(
        [](Kokkos_Profiling_SpaceHandle, const char* label, const void*, std::uint64_t) {
          waits.push_back(std::string("allocation: ") + label);
        });
    tools::set_begin_fence_callback([](const char* label, std::uint32_t, std::uint64_t*) {
      // Kokkos itself fences around each callback of a tool.
      if (!std::string_view(label).starts_with("Kokkos::Tools::"))
        waits.push_back(std::string("fence: ") + label);
    });
    tools::set_begin_deep_copy_callback([](Kokkos_Profiling_SpaceHandle, const char*, const void*,
                                           Kokkos_Profiling_SpaceHandle, const char*, const void*,
                                           std::uint64_t) { waits.emplace_back("copy"); });
    const auto on_kernel = +[](const char* label, std::uint32_t instance, std::uint64_t*) {
      kernels.insert(label);
      instances.insert(instance);
    };
    tools::set_begin_parallel_for_callback(on_kernel);
    tools::set_begin_parallel_reduce_callback(on_kernel);
    tools::set_begin_parallel_scan_callback(on_kernel);
  }

  ~Listener() { tools::set_callbacks({}); }
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
};

}  // namespace sheaf::test
