#pragma once

#include "backend/versions.hpp"

namespace sheaf {

std::vector<Version> mpi_versions();

}  // namespace sheaf
