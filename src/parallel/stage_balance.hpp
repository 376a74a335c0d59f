#pragma once

#include "parallel/layout.hpp"

namespace sheaf {

/// A pipeline's time for a microbatch in its steady state, over that of its busiest rank's own work.
double tick_stretch(const LayoutNeeds& model, const ParallelKeys& keys);

}  // namespace sheaf
