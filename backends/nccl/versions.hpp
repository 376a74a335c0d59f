#pragma once

#include "backend/versions.hpp"

namespace sheaf {

std::vector<Version> nccl_versions();

}  // namespace sheaf
