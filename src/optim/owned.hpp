#pragma once

#include "core/tensor_block.hpp"
#include "model/parameters.hpp"

namespace sheaf {

/// Elements of a tensor that this rank owns. Of the ranks that hold an element, exactly one owns it.
struct Owned {
  const NamedTensor* tensor;
  TensorBlock in_tensor;
  MasterWeights weights;  ///< the same block of the parameter

  /// Its first element's place in the bucket's shard. From there the rows are `pitch` apart.
  Index at() const { return -weights.own.first; }
  Index pitch() const { return weights.value.stride; }
};

/// `weights` are those of the tensor's parameter.
std::vector<Owned> owned_of(const MasterWeights& weights, const NamedTensor& tensor);
/// Leaves out the tensors that stay in their source.
std::vector<Owned> owned_by(std::span<const Parameter* const> parameters);

}  // namespace sheaf
