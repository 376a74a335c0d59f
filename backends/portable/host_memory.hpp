#pragma once

#include <filesystem>

#include "core/scalar.hpp"

namespace sheaf {

/// The machine's memory, or the lower limit that a container or a batch job sets through control groups.
/// /proc and /sys are looked for under `root`.
Index host_memory_bytes(const std::filesystem::path& root = "/");

}  // namespace sheaf
