#include "nccl/faults.hpp"

#include <fmt/core.h>

#include <chrono>
#include <mutex>

#include "backend/job.hpp"

namespace sheaf::nccl {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds time_to_unwind(15);

std::mutex mutex;
std::string thrown;
Clock::time_point thrown_at;

std::string describe(ncclResult_t result, const char* what) {
  // NCCL keeps its last warning, whatever NCCL_DEBUG says.
  const std::string cause = ncclGetLastError(nullptr);
  const bool is_memory = cause.find("out of memory") != std::string::npos;
  return fmt::format("NCCL, {}: {}. {}{}", what, ncclGetErrorString(result), cause,
                     is_memory ? ". NCCL takes more of the GPU than the plan left it; lower "
                                 "train.packs_per_pass, or set train.recompute: true"
                               : "");
}

}  // namespace

void check(ncclResult_t result, const char* what) {
  if (result == ncclSuccess) return;
  const std::lock_guard lock(mutex);
  thrown = describe(result, what);
  thrown_at = Clock::now();
  if (result == ncclSystemError || result == ncclRemoteError) throw LinkError(thrown);
  throw Error(thrown);
}

std::string fault_of(ncclComm_t communicator) {
  ncclResult_t state = ncclSuccess;
  if (const ncclResult_t asked = ncclCommGetAsyncError(communicator, &state); asked != ncclSuccess)
    state = asked;
  return state == ncclSuccess || state == ncclInProgress ? "" : describe(state, "during a collective");
}

std::string unreported_fault() {
  const std::lock_guard lock(mutex);
  return Clock::now() - thrown_at > time_to_unwind ? thrown : "";
}

void forget_faults() {
  const std::lock_guard lock(mutex);
  thrown.clear();
}

}  // namespace sheaf::nccl
