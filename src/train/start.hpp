#pragma once

#include "checkpoint/checkpoint.hpp"
#include "train/engine.hpp"

// Chooses the weights that an engine starts with, and logs the choice.

namespace sheaf {

/// That of `train.init_from`, if the deck names one.
std::optional<Checkpoint> initial_checkpoint(const Plan& plan, const Log& log);

/// With those of `checkpoint`, if there is one; or else of `model.from`, or fresh ones.
std::unique_ptr<Engine> start_engine(std::unique_ptr<Plan> plan, const std::optional<Checkpoint>& checkpoint,
                                     const Log& log);

/// For a command that only reads the run: with its newest checkpoint, or that of `step`.
std::unique_ptr<Engine> start_trained_engine(std::unique_ptr<Plan> plan, std::optional<Index> step,
                                             const Log& log);

}  // namespace sheaf
