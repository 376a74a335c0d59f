#pragma once

#include <filesystem>

#include "data/shard.hpp"

namespace sheaf {

/// Maps a Megatron `.idx` and the `.bin` beside it. A document is the run of sequences that the index gives.
Shard open_megatron(const std::filesystem::path& index, Index vocabulary, CheckBudget& budget);

}  // namespace sheaf
