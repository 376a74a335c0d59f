#pragma once

#include <string>
#include <vector>

namespace sheaf {

struct Version {
  std::string name;
  std::string number;
};

/// For a library that counts 10,000 for each major version and 100 for each minor one.
inline std::string dotted_version(std::size_t number) {
  return std::to_string(number / 10000) + '.' + std::to_string(number / 100 % 100) + '.' +
         std::to_string(number % 100);
}

// Each backend defines its own, if it is built.
std::vector<Version> portable_versions();
std::vector<Version> cpu_versions();
std::vector<Version> cuda_versions();
std::vector<Version> hip_versions();
std::vector<Version> mpi_versions();
std::vector<Version> nccl_versions();

std::string sheaf_version();

/// Of Sheaf, the compiler, Kokkos and this build's vendor libraries. A shared library gives that of the copy
/// that is loaded. It needs no device.
std::vector<Version> build_versions();

/// The same on one line, which starts with Sheaf's number.
std::string version_line();

}  // namespace sheaf
