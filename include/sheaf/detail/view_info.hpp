#pragma once

#include <cstdint>

namespace sheaf {
inline namespace api {

enum class ElementType : std::uint8_t { fp32, bf16, other };

namespace views {

/// A Kokkos view without its type.
struct Info {
  void* data = nullptr;
  ElementType type = ElementType::other;
  std::int64_t element_bytes = 0;
  int rank = 0;
  std::int64_t extents[3] = {1, 1, 1};
  std::int64_t strides[3] = {1, 1, 1};
  const char* memory_space = "";
  bool is_reachable = false;  ///< by kernels of the default execution space
};

}  // namespace views
}  // namespace api
}  // namespace sheaf
