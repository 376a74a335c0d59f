#pragma once

#include <vector>

#include "core/arena.hpp"
#include "model/parameters.hpp"
#include "parallel/mesh.hpp"

namespace sheaf {

/// Parameters that are treated alike and lie in one flat range, so that one call reduces or updates them.
struct Bucket {
  ParameterKind kind = ParameterKind::matrix;
  ParameterGroup group = ParameterGroup::decoder;
  bool trainable = true;
  Group holders = Group::replicas;
  Index layer = 0;
  bool takes_muon = false;
  std::vector<Parameter*> parameters;

  MasterWeights weights;  ///< one row, of which `weights.own` is this rank's shard
  float* grad = nullptr;  ///< whole, but summed over the holders only in the shard; null unless it trains

  IndexRange shard() const { return weights.own; }
};

/// Gives parameters and gradients their place in memory, as ZeRO's stage 1 does (Rajbhandari et al.,
/// arXiv:1910.02054): the ranks that hold a bucket reduce-scatter its gradient, each updates its own shard,
/// and they all-gather the weights.
class Sharding {
 public:
  /// Unless the run `trains`, there are only the weights that the layers read.
  Sharding(Parameters& parameters, const Mesh& mesh, DType type, bool trains, bool with_muon);

  /// Padding must be zeroed by the caller.
  void bind(Arena& weights, Arena& grads, Arena& scratch);

  const std::vector<Bucket>& buckets() const { return buckets_; }
  /// The buckets that have gradients.
  const std::vector<const Bucket*>& trainable() const { return trainable_; }
  /// Whether the backward pass has to sum any gradient over ranks.
  bool is_replicated() const;

  /// For a group whose layers only add to their gradients.
  void zero_gradients(ParameterGroup group) const;
  /// Starts to reduce-scatter the gradients that are complete after `layer`, beside the backward pass.
  void start_reduce(Index layer) const;
  void finish_reduce() const;
  /// For those that are complete only after the last microbatch: the encoder's, and those of an embedding
  /// that both ends of a pipeline hold.
  void reduce_late() const;
  void all_gather_weights() const;

 private:
  const Mesh& mesh_;
  DType type_;
  std::vector<Bucket> buckets_;
  std::vector<const Bucket*> trainable_;
  std::vector<Parameter*> in_fp8_;  ///< these are in no bucket
};

}  // namespace sheaf
