#pragma once

#include <span>

#include "backend/communicator.hpp"

namespace sheaf::mpi {

/// Adds the terms in their order, on the host. bf16 is added in fp32 and rounded once. `sum` may be a term.
void add_terms(std::span<const void* const> terms, void* sum, Index count, Element element);

}  // namespace sheaf::mpi
