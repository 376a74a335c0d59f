#pragma once

#include <filesystem>

#include "report/machine.hpp"

namespace sheaf {

/// One start of a run: the first, or one that continues it.
struct Invocation {
  std::string deck;  ///< resolved
  Index after_step = 0;
  // What the deck may leave to the machine.
  std::string backend;
  std::string precision;
  Index packs_per_pass = 0;
  Machine machine;
};

/// Writes `deck.yaml` and `versions.json` to the next numbered folder inside `folder`.
void record_invocation(const std::filesystem::path& folder, const Invocation& invocation);

}  // namespace sheaf
