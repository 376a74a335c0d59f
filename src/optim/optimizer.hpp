#pragma once

#include <memory>

#include "backend/backend.hpp"
#include "deck/deck.hpp"
#include "kernels/moments.hpp"
#include "kernels/step_state.hpp"
#include "optim/sharding.hpp"

namespace sheaf {

/// Updates this rank's shards of the trainable buckets.
class Optimizer {
 public:
  /// A value for each element of a bucket's shard, which starts at zero. Checkpoints store it under `name`.
  struct State {
    const char* name;
    const Bucket* bucket;
    Matrix values;  ///< one row
  };

  virtual ~Optimizer() = default;

  /// Takes its memory, after `Sharding::bind`. It leaves `scratch` rewound, for the layers.
  virtual void bind(Arena& state, Arena& scratch) = 0;
  virtual const std::vector<State>& state() const = 0;
  /// Enqueues the update with the gradient scale and the learning rate in `totals`, which is on the device.
  /// It changes no weight or state unless `totals->applied`, and may overwrite the gradients.
  virtual void step(StepTotals* totals) const = 0;
};

/// What differs from bucket to bucket.
class Rates {
 public:
  /// `encoder_lr` is the peak rate of `ParameterGroup::encoder`, if that has its own.
  Rates(const OptimizerKeys& keys, std::optional<double> encoder_lr)
      : encoder_scale_(encoder_lr ? static_cast<float>(*encoder_lr / keys.lr) : 1),
        weight_decay_(static_cast<float>(keys.weight_decay)) {}

  /// Of the step's learning rate.
  float scale(const Bucket& bucket) const {
    return bucket.group == ParameterGroup::encoder ? encoder_scale_ : 1;
  }
  float weight_decay(const Bucket& bucket) const {
    return bucket.kind == ParameterKind::vector ? 0 : weight_decay_;
  }

 private:
  float encoder_scale_;
  float weight_decay_;
};

/// The whole shard, or for moments that are rounded each rectangle of a tensor.
std::vector<ShardStretch> stretches_of(const Bucket& bucket, DType moments);

/// Muon for the buckets that take it, and AdamW for the others.
std::unique_ptr<Optimizer> make_muon(Backend& backend, const Mesh& mesh, const Sharding& sharding,
                                     const OptimizerKeys& keys, const Rates& rates);
/// Only for those others.
std::unique_ptr<Optimizer> make_adamw(const Device& device, const Sharding& sharding,
                                      const OptimizerKeys& keys, const Rates& rates);

/// Adds the squares of this rank's shards of the gradients to `totals`. Each element of the model is in one
/// rank's shard, so the sum over all ranks is the square of the global norm.
void add_gradient_squares(const Device& device, const Sharding& sharding, StepTotals* totals);

}  // namespace sheaf
