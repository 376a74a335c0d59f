#include "portable/host_memory.hpp"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>

namespace sheaf {

Index host_memory_bytes(const std::filesystem::path& root) {
  Index bytes = Index{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  // Each line is "number:controllers:group". Version 2 of control groups names no controller.
  std::ifstream groups(root / "proc/self/cgroup");
  std::string number;
  std::string controllers;
  std::string group;
  while (std::getline(groups, number, ':') && std::getline(groups, controllers, ':') &&
         std::getline(groups, group)) {
    if (!controllers.empty() && controllers != "memory") continue;
    // The limit of every group above holds too.
    std::filesystem::path folder = root / "sys/fs/cgroup" / controllers;
    for (const auto& name : "." / std::filesystem::path(group).relative_path()) {
      folder /= name;
      std::ifstream file(folder / (controllers.empty() ? "memory.max" : "memory.limit_in_bytes"));
      if (Index limit = 0; file >> limit) bytes = std::min(bytes, limit);  // no limit reads "max"
    }
  }
  return bytes;
}

}  // namespace sheaf
