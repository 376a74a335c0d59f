#pragma once

#include <string>
#include <vector>

#include "backend/communicator.hpp"
#include "core/log.hpp"
#include "deck/deck.hpp"

namespace sheaf {

struct BenchOptions {
  Index steps = 20;                   ///< the first quarter is not timed
  std::vector<std::string> backends;  ///< the deck's if empty
  bool deck_only = false;             ///< time the deck's own graphs, not every scope
};

/// Prints a table of step times by graph scope, and one of the step's parts beside their floors.
/// Throws if the backend declines an operation, since the figures would then be another backend's.
void bench_deck(World& world, const Device& device, const Deck& deck, const BenchOptions& options,
                const Log& print, const Log& log);

}  // namespace sheaf
