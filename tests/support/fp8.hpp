#pragma once

#include <catch2/catch_test_macros.hpp>
#include <cmath>
#include <vector>

#include "backend/registry.hpp"
#include "support/rig.hpp"

namespace sheaf::test {

/// Skips the running test unless the best backend has fp8.
inline std::unique_ptr<Backend> fp8_backend() {
  std::unique_ptr<Backend> backend = make_backend("auto", device());
  if (!backend->hardware().fp8) SKIP("fp8 needs the cuda backend on Hopper or later");
  return backend;
}

/// Rounding to m bits after the point leaves an error spread evenly over 2^-m of the value, or less. This
/// bounds its root mean square.
inline const double e4m3_error = 0x1p-3 / std::sqrt(12);
inline const double e5m2_error = 0x1p-2 / std::sqrt(12);

/// The errors of two factors are independent.
inline const double fp8_forward_error = std::hypot(e4m3_error, e4m3_error);
inline const double fp8_gradient_error = std::hypot(e4m3_error, e5m2_error);

/// Cut to two bits after the point and to seven binades, which both formats hold exactly.
inline std::vector<float> coarse(std::vector<float> values, float deviation = 1) {
  for (float& value : values) {
    value =
        std::abs(value) < deviation / 16 ? 0 : bits_as<float>(bits_as<std::uint32_t>(value) & 0xffe00000U);
  }
  return values;
}

}  // namespace sheaf::test
