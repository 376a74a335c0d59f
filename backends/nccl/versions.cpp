#include "nccl/versions.hpp"

#include <nccl.h>

namespace sheaf {

std::vector<Version> nccl_versions() {
  int number = 0;
  ncclGetVersion(&number);
  return {{"NCCL", dotted_version(number)}};
}

}  // namespace sheaf
