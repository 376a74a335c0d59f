#pragma once

#include <vector>

#include "core/arena.hpp"
#include "model/parameters.hpp"
#include "parallel/mesh.hpp"

namespace sheaf {

/// Parameters that lie in one flat range, and are reduced and updated together. Each of the ranks that
/// hold them keeps the optimizer's state for an equal part, updates that part and sends it to the others.
struct Bucket {
  Role role = Role::matrix;
  Group holders = Group::replicas;
  Index layer = 0;
  Tower tower = Tower::decoder;
  std::vector<Parameter*> parameters;

  MasterWeights weights;  ///< one row
  float* grad = nullptr;  ///< whole, but summed over the holders only in `weights.own`
  // For `weights.own`.
  float* mean = nullptr;
  float* variance = nullptr;
};

/// Gives parameters their place in memory.
class Buckets {
 public:
  Buckets(Parameters& parameters, const Mesh& mesh, DType type);

  /// Without `trained`, only the weights that the layers read. Padding must be zeroed by the caller.
  void bind(Arena& weights, Arena& grads, Arena& moments, bool trained);

  const std::vector<Bucket>& all() const { return buckets_; }
  /// Whether any gradient has to be summed over ranks.
  bool are_shared() const;

  /// Starts to sum the gradients that are complete after `layer`, beside the rest of the backward pass.
  void start_reducing(Index layer) const;
  void finish_reducing() const;
  /// What waits for the update: the encoder, and an embedding that ties the two ends of a pipeline.
  void reduce_late() const;
  /// After the update.
  void share_weights() const;

 private:
  const Mesh& mesh_;
  DType type_;
  std::vector<Bucket> buckets_;
};

}  // namespace sheaf
