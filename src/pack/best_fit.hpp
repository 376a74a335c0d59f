#pragma once

#include <span>
#include <vector>

#include "deck/deck.hpp"
#include "pack/pack.hpp"

namespace sheaf {

/// Packs a window of segments, none longer than the budget. Within a pack they keep the window's order.
std::vector<Pack> pack_best_fit(std::span<const Segment> segments, const PackingKeys& keys);

}  // namespace sheaf
