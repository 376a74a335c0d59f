#pragma once

#include "checkpoint/weight_folder.hpp"
#include "families/family.hpp"

namespace sheaf {

/// A Hugging Face folder's tensors under Sheaf's names, for the loader and the exporter to take one by one.
/// Quantized weights appear in bf16, and the embedding and the head with the rows of new tokens.
class FolderTensors {
 public:
  /// `stored` are the folder's tensors, if they are open already.
  FolderTensors(std::filesystem::path folder, const TensorNames& names, bool tied_head,
                const NewTokens& new_tokens, std::map<std::string, StoredTensor> stored = {});

  /// The stored tensors that hold one of Sheaf's: parts of one size in order, or the whole and its tied copy.
  /// Their elements are in the folder's `ExpertOrder`. Throws `InputError`, naming the tensor, if one is
  /// missing or misshapen.
  std::vector<StoredTensor> take(const std::string& name, const std::vector<Index>& shape);
  const std::map<std::string, StoredTensor>& rest() const { return rest_; }

 private:
  /// A huge table may be stored as runs of rows, of which only the last is shorter. Otherwise it is whole.
  std::vector<TensorPart> shards_of(const std::string& name, const std::vector<Index>& shape) const;

  std::filesystem::path folder_;
  const TensorNames& names_;
  bool tied_head_;
  std::map<std::string, StoredTensor> rest_;
};

}  // namespace sheaf
