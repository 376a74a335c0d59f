#pragma once

#include "backend/versions.hpp"

namespace sheaf {

std::vector<Version> cpu_versions();

}  // namespace sheaf
