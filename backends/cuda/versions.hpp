#pragma once

#include "backend/versions.hpp"

namespace sheaf {

std::vector<Version> cuda_versions();

}  // namespace sheaf
