#pragma once

// RCCL has NCCL's names.
#include <rccl/rccl.h>
