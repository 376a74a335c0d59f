#pragma once

#include <optional>

#include "core/scalar.hpp"

namespace sheaf {

class BaseDigest;
class SavedTensors;

/// What an engine starts with, besides its deck.
struct Start {
  const SavedTensors* saved = nullptr;  ///< its weights take the place of the deck's
  std::optional<Index> updates;         ///< of a run that continues, with the optimizer's state in `saved`
  const BaseDigest* digest = nullptr;   ///< of `model.from`; it hears what is read
  bool saves = false;  ///< only such a run keeps each `Parameter::original`, and may take a `Snapshot`
};

}  // namespace sheaf
