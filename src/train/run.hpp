#pragma once

#include "backend/communicator.hpp"
#include "core/log.hpp"
#include "deck/deck.hpp"
#include "train/metrics.hpp"

// Whole runs, as the program's commands make them. Every rank makes the same call.

namespace sheaf {

/// Trains, evaluates on `data.eval` if there is one, and on rank 0 writes the metrics to `output.dir`.
void train_deck(World& world, const Device& device, const Deck& deck, const Log& log);

EvalMetrics evaluate_deck(World& world, const Device& device, const Deck& deck, const Log& log);

}  // namespace sheaf
