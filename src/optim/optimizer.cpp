#include "optim/optimizer.hpp"

#include "backend/profiling.hpp"
#include "kernels/adamw.hpp"
#include "optim/owned.hpp"

namespace sheaf {
namespace {

/// AdamW (Loshchilov and Hutter, arXiv:1711.05101) as PyTorch has it.
class Adamw final : public Optimizer {
 public:
  Adamw(const Device& device, const Sharding& sharding, const OptimizerKeys& keys, const Rates& rates)
      : device_(device), sharding_(sharding), keys_(keys), rates_(rates) {}

  void bind(Arena& state, Arena& /*scratch*/) override {
    state_.clear();
    for (const Bucket* bucket : sharding_.trainable()) {
      if (bucket->takes_muon) continue;
      for (const char* name : {"mean", "variance"})
        state_.push_back({name, bucket, state.matrix(keys_.moments, 1, bucket->shard().count)});
    }
  }

  const std::vector<State>& state() const override { return state_; }

  void step(StepTotals* totals) const override {
    const AdamwSettings settings{keys_.betas[0], keys_.betas[1], keys_.eps};
    prepare_adamw(device_, settings, totals);
    for (std::size_t i = 0; i < state_.size(); i += 2) {
      const Bucket& bucket = *state_[i].bucket;
      const IndexRange shard = bucket.shard();
      const PartScope part(Part::optimizer, {}, (12 + 4 * size_of(keys_.moments)) * shard.count);
      for (const ShardStretch& stretch : stretches_of(bucket, keys_.moments)) {
        adamw(device_, settings, totals,
              {.weights = bucket.own_weights(),
               .gradient = bucket.own_grad,
               .mean = state_[i].values,
               .variance = state_[i + 1].values,
               .stretch = stretch,
               .weight_decay = rates_.weight_decay(bucket),
               .rate_scale = rates_.scale(bucket)});
      }
    }
  }

 private:
  const Device& device_;
  const Sharding& sharding_;
  OptimizerKeys keys_;
  Rates rates_;
  std::vector<State> state_;
};

}  // namespace

std::vector<ShardStretch> stretches_of(const Bucket& bucket, DType moments) {
  if (moments == DType::f32) return {{{0, bucket.shard().count}}};
  std::vector<ShardStretch> stretches;
  for (const Owned& owned : owned_by(bucket.parameters)) {
    Random tensor(0);
    for (const char letter : owned.tensor->name) tensor = tensor.fork(static_cast<unsigned char>(letter));
    const auto [first, rows, cols, stride] = owned.in_tensor;
    stretches.push_back(
        {{owned.at(), (rows - 1) * owned.pitch() + cols}, tensor, first, owned.pitch(), stride});
  }
  return stretches;
}

std::unique_ptr<Optimizer> make_adamw(const Device& device, const Sharding& sharding,
                                      const OptimizerKeys& keys, const Rates& rates) {
  return std::make_unique<Adamw>(device, sharding, keys, rates);
}

void add_gradient_squares(const Device& device, const Sharding& sharding, StepTotals* totals) {
  for (const Bucket* bucket : sharding.trainable()) {
    const IndexRange shard = bucket->shard();
    const PartScope part(Part::optimizer, {}, shard.count * size_of(DType::f32));
    add_sum(device, bucket->own_grad, shard.count, Terms::squares, totals, &totals->sums.gradient_squares);
  }
}

}  // namespace sheaf
