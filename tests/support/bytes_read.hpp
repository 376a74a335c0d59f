#pragma once

#include <catch2/catch_test_macros.hpp>
#include <fstream>
#include <string>

namespace sheaf::test {

/// What this process and its ended children have asked the system for, cached or not.
inline double bytes_read() {
  std::ifstream counts("/proc/self/io");
  std::string name;
  double bytes = 0;
  if (!(counts >> name >> bytes)) SKIP("this system does not count reads");
  return bytes;
}

}  // namespace sheaf::test
