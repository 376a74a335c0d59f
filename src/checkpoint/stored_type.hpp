#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "core/scalar.hpp"

namespace sheaf {

/// One of safetensors' element types.
struct StoredType {
  std::string_view name;
  Index bytes;
  void (*convert)(const char* from, std::span<float> to);          ///< null unless weights can have this type
  void (*store)(std::span<const float> from, char* to) = nullptr;  ///< null unless Sheaf exports it
};

/// Null for the other types, whose tensors can be listed but not read.
const StoredType* find_stored_type(std::string_view name);

}  // namespace sheaf
