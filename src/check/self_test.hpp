#pragma once

#include <memory>

#include "backend/backend.hpp"

namespace sheaf::check {

/// `fast`, for hardware on which its attention, experts and fp8 layers may never have run. Where one takes
/// another path than in `tested`, that path is first held to `tested` on a small problem. If it misses, the
/// offer has the operation of `tested`, and the reason.
std::unique_ptr<Backend> with_self_test(std::unique_ptr<Backend> fast, std::unique_ptr<Backend> tested);

/// Holds a linear layer, attention, the delta mixer and the experts on `fast` to those on `tested`, in both
/// types. Empty if they agree and repeat, also from a graph.
std::string fault_of_operations(Backend& fast, Backend& tested);

}  // namespace sheaf::check
