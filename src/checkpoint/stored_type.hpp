#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "core/random.hpp"
#include "core/scalar.hpp"

namespace sheaf {

/// One of safetensors' element types.
struct StoredType {
  std::string_view name;
  Index bytes;
  void (*convert)(const char* from, std::span<float> to);          ///< null unless weights can have this type
  void (*store)(std::span<const float> from, char* to) = nullptr;  ///< null unless Sheaf exports it
};

Index elements_of(const std::vector<Index>& shape);

/// Null for the other types, whose tensors can be listed but not read.
const StoredType* find_stored_type(std::string_view name);

/// Stores each value as one of its two neighbours in a 16-bit `type`, with chances that make it right on
/// average. Value `i` draws `random`'s number `first + i`.
void store_unbiased(const StoredType& type, std::span<const float> from, char* to, Random random,
                    Index first);

}  // namespace sheaf
