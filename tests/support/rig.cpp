#include "support/rig.hpp"

#include <catch2/catch_test_macros.hpp>

#include "backend/registry.hpp"

namespace sheaf::test {

const Device& device() {
  static const std::string missing = missing_hardware();
  if (!missing.empty()) SKIP(missing);
  static const Device shared;
  return shared;
}

}  // namespace sheaf::test
