#pragma once

#include "core/device.hpp"
#include "core/log.hpp"
#include "deck/deck.hpp"
#include "train/metrics.hpp"

// Whole runs, as the program's commands make them.

namespace sheaf {

/// Trains, evaluates on `data.eval` if there is one, and writes the metrics to `output.dir`.
void train_deck(const Device& device, const Deck& deck, const Log& log);

EvalMetrics evaluate_deck(const Device& device, const Deck& deck, const Log& log);

}  // namespace sheaf
