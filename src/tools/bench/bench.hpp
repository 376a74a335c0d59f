#pragma once

#include <string>
#include <vector>

#include "backend/communicator.hpp"
#include "core/log.hpp"
#include "deck/deck.hpp"
#include "tools/bench/output.hpp"

namespace sheaf {

struct BenchOptions {
  std::optional<Index> steps;           ///< the first quarter is not timed
  std::vector<std::string> backends;    ///< the deck's if empty
  std::vector<std::string> precisions;  ///< likewise
  bool deck_only = false;               ///< time the deck's own graphs, not every scope
  std::string deck_name;
  std::string machine_name;  ///< the hardware's if empty
  BenchFiles files;
};

/// Times each backend in each precision, and prints the tables. Throws if the runs disagree, and if a backend
/// declines an operation, since the figures would then be another backend's.
void bench_deck(World& world, const Device& device, const Deck& deck, const BenchOptions& options,
                const Log& print, const Log& log);

}  // namespace sheaf
