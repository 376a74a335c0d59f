#pragma once

#include <array>
#include <optional>

#include "config/types.hpp"

namespace sheaf {

/// The rows and columns of a weight that share a scale.
using ScaleBlock = std::array<Index, 2>;

/// Of a `quantization_config`, if it has blocks. Throws `InputError`, naming the method, unless the weights
/// are fp8 or MXFP4 values that are multiplied by their scales.
std::optional<ScaleBlock> read_fp8_config(const Value& config);

}  // namespace sheaf
