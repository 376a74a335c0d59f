#pragma once

#include <functional>
#include <vector>

#include "core/arena.hpp"
#include "model/microbatch.hpp"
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
  bool is_lent = false;  ///< its whole weights and gradient have memory only while its layer runs
  std::vector<Parameter*> parameters;

  MasterWeights weights;  ///< one row, of which `weights.own` is this rank's shard
  // Null unless it trains.
  float* grad = nullptr;      ///< whole: this rank's terms
  float* own_grad = nullptr;  ///< the shard, summed over the holders; within `grad` unless that is lent

  IndexRange shard() const { return weights.own; }
  MasterWeights own_weights() const {
    return {{weights.home_of(shard().first), weights.value.type, 1, shard().count, shard().count},
            weights.remainder,
            {0, shard().count}};
  }
};

/// Gives parameters and gradients their place in memory, as ZeRO does (Rajbhandari et al., arXiv:1910.02054).
/// In its stage 1, the ranks that hold a bucket reduce-scatter its gradient once in a step, each updates its
/// own shard, and they all-gather the weights. In its stage 3 they keep only their shards, and do both in
/// every pass, in two buffers that they lend to the even and the odd layers.
class Sharding {
 public:
  /// Unless the run `trains`, there are only the weights that the layers read. The matrices of the first
  /// `lent_layers` take stage 3.
  Sharding(Parameters& parameters, const Mesh& mesh, DType type, bool trains, bool with_muon,
           Index lent_layers = 0);

  /// Padding must be zeroed by the caller.
  void bind(Arena& weights, Arena& grads, Arena& scratch);

  /// After `bind`: how many bytes at the start of the gradients may also be the last bytes of other buffers,
  /// in a step of one microbatch. `freed(layer)` says how many of those are no longer needed in that layer's
  /// backward pass.
  Index shareable_bytes(const std::function<Index(Index layer)>& freed) const;

  const std::vector<Bucket>& buckets() const { return buckets_; }
  /// The buckets that have gradients.
  const std::vector<const Bucket*>& trainable() const { return trainable_; }
  /// Whether the backward pass has to sum any gradient over ranks.
  bool is_replicated() const;

  /// For a group whose layers only add to their gradients.
  void zero_gradients(ParameterGroup group) const;
  /// Starts to gather a layer's lent weights, and before a backward pass to clear their gradient. The layer
  /// before the last one must be done.
  Event fetch(Index layer, bool is_backward) const;
  /// After `layer`'s backward pass, and beside the rest: starts to reduce-scatter its lent gradients, and the
  /// others if they are complete, as `mb.reduce` says.
  void start_reduce(Index layer, const Microbatch& mb) const;
  void finish_reduce(const Microbatch& mb) const;
  /// For those that are complete only after the last microbatch: the encoder's, and those of an embedding
  /// that both ends of a pipeline hold.
  void reduce_late() const;
  void all_gather_weights() const;
  /// The same for the frozen ones too, once each rank has loaded its shards.
  void share_weights() const;

 private:
  void all_gather(const Bucket& bucket) const;
  DType type_of(const Bucket& bucket) const {
    return bucket.kind == ParameterKind::matrix ? type_ : DType::f32;
  }
  Index size_of_whole(const Bucket& bucket) const;

  const Mesh& mesh_;
  DType type_;
  bool lends_ = false;
  std::vector<Bucket> buckets_;
  std::vector<const Bucket*> trainable_;
  std::vector<Parameter*> in_fp8_;  ///< these are in no bucket
};

}  // namespace sheaf
