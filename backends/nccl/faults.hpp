#pragma once

#include <nccl.h>

#include <string>

namespace sheaf::nccl {

/// Throws `LinkError` for a fault of the network or of another rank, and otherwise `Error`.
void check(ncclResult_t result, const char* what);

// For the watchdog's thread. Both are empty without a fault.

/// NCCL reports a fault during a collective only when asked, and the collective never ends.
std::string fault_of(ncclComm_t communicator);
/// What `check` threw a while ago. Unwinding frees device memory, which may wait for ever for a collective.
std::string unreported_fault();
void forget_faults();

}  // namespace sheaf::nccl
