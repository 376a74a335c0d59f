#pragma once

#include "backend/versions.hpp"

namespace sheaf {

std::vector<Version> portable_versions();

}  // namespace sheaf
