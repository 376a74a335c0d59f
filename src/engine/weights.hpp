#pragma once

#include <filesystem>
#include <vector>

#include "checkpoint/slices.hpp"
#include "engine/rank_state.hpp"
#include "engine/start.hpp"

// Moves parameters between Hugging Face's named tensors and the device.

namespace sheaf {

/// Takes each tensor from the first that has it: `from.saved`; `lora.from` or `model.from`; the
/// seed. Throws `InputError`, naming the tensor, if one is missing, unknown or misshapen.
///
/// All ranks call it. Each reads only what it owns, and gets the rest from the other holders.
void load_weights(RankState& rank, const Deck& deck, const Start& from);
/// Throws as that does, if the weights' files are there. It reads only their headers, and a tied head's copy.
/// For a plan, it also marks the frozen tensors that would stay in `model.from`.
void check_weights(Parameters& parameters, const Deck& deck);

/// One of a parameter's tensors in fp32, from its master weights or its gradient. What this rank does not
/// own is zero, so the ranks' results add up to the whole.
std::vector<float> read_tensor(const Device& device, const MasterWeights& source, const NamedTensor& tensor);

}  // namespace sheaf
