#pragma once

#include "checkpoint/weight_folder.hpp"
#include "families/family.hpp"

// Weights that a run takes in another form than their folder stores. They are computed as they are read.

namespace sheaf {

/// Replaces each fp8 weight by its product with its scales, in bf16, and removes all scales. Throws
/// `InputError` for another quantization, and for scales that are missing or do not fit.
void widen_fp8(const std::filesystem::path& folder, std::map<std::string, StoredTensor>& tensors);

/// Likewise for the experts' matrices in MXFP4, which get the shape and the order of a bf16 folder's.
void widen_mxfp4(const TensorNames& names, std::map<std::string, StoredTensor>& tensors);

/// An embedding or a head in which each new row is the mean of the old tokens' rows. A new token's logit is
/// then the mean of theirs, so it takes next to no probability from them.
StoredTensor with_new_rows(const StoredTensor& stored, const NewTokens& tokens);

}  // namespace sheaf
