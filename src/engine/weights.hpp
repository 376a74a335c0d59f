#pragma once

#include <filesystem>
#include <vector>

#include "backend/backend.hpp"
#include "checkpoint/slices.hpp"
#include "deck/deck.hpp"
#include "model/parameters.hpp"

// Moves parameters between Hugging Face's named tensors and the device.

namespace sheaf {

/// Takes each tensor from the first that has it: `saved`, which may be null; `lora.from` or `model.from`; the
/// seed. Throws `InputError`, naming the tensor, if one is missing, unknown or misshapen. Unless the run
/// `saves` checkpoints, it keeps no `Parameter::original`.
void load_weights(Backend& backend, Parameters& parameters, const Tuning& tuning, const Deck& deck,
                  const SavedTensors* saved, bool saves);
/// Throws as that does, if the weights' files are there. It reads only their headers, and a tied head's copy.
void check_weights(const Parameters& parameters, const Deck& deck);

/// One of a parameter's tensors in fp32, from its master weights or its gradient. What this rank does not
/// own is zero, so the ranks' results add up to the whole.
std::vector<float> read_tensor(const Device& device, const MasterWeights& source, const NamedTensor& tensor);

}  // namespace sheaf
