#pragma once

#include <filesystem>
#include <vector>

#include "checkpoint/slices.hpp"
#include "model/parameters.hpp"

// Moves parameters between Hugging Face's named tensors and the device.

namespace sheaf {

void draw_weights(const Device& device, const Parameters& parameters, std::uint64_t seed);

/// Throws `InputError`, naming the tensor, if one is missing, unknown or misshapen.
void load_weights(const Device& device, const Parameters& parameters, const std::filesystem::path& folder);
/// Leaves the encoder as it is if `saved` lacks it: a run without images has none.
void load_weights(const Device& device, const Parameters& parameters, const SavedTensors& saved);
bool lacks_encoder(const SavedTensors& saved, const Parameters& parameters);

/// The name under which parameters declare a stored tensor.
std::string declared_name(const std::string& stored_name);

/// One of a parameter's tensors in fp32, from its master weights or its gradient. What this rank does not
/// own is zero, so the ranks' results add up to the whole.
std::vector<float> read_tensor(const Device& device, const MasterWeights& source, const NamedTensor& tensor);

}  // namespace sheaf
