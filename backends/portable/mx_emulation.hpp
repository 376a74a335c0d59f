#pragma once

#include "kernels/mx/operations.hpp"
#include "kernels/tiled.hpp"

namespace sheaf {

/// Widens the codes to bf16, which is exact, and multiplies those. It is slower than bf16 alone.
mx::Multiplier emulate_mx(Backend& backend, const TileMath& math);

}  // namespace sheaf
