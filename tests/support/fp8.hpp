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

using check::e4m3_error;
using check::e5m2_error;
using check::fp8_forward_error;
using check::fp8_gradient_error;

/// Cut to two bits after the point and to seven binades, which both formats hold exactly.
inline std::vector<float> coarse(std::vector<float> values, float deviation = 1) {
  for (float& value : values) {
    value =
        std::abs(value) < deviation / 16 ? 0 : bits_as<float>(bits_as<std::uint32_t>(value) & 0xffe00000U);
  }
  return values;
}

}  // namespace sheaf::test
