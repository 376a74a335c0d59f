#include "cuda/nvtx.hpp"

#include <nvtx3/nvToolsExt.h>

namespace sheaf::cuda {

void push_nvtx_range(const char* label) { nvtxRangePushA(label); }

void pop_nvtx_range() { nvtxRangePop(); }

}  // namespace sheaf::cuda
