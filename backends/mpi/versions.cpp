#include "mpi/versions.hpp"

#include <mpi.h>

#include <algorithm>
#include <array>

namespace sheaf {

std::vector<Version> mpi_versions() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);  // allowed before MPI_Init
  // The name and the number come first, and then up to pages of build options.
  std::string name(text.data());
  name.resize(std::min(name.size(), name.find_first_of(",\n")));
  std::ranges::replace(name, '\t', ' ');
  return {{"MPI", name}};
}

}  // namespace sheaf
