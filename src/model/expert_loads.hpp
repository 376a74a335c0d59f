#pragma once

#include <map>

#include "core/arena.hpp"
#include "kernels/step_state.hpp"
#include "model/parameters.hpp"
#include "parallel/mesh.hpp"

namespace sheaf {

/// Of one step. A layer without counts, which is dense or lies below all that train, has a 0 and no dead
/// expert.
struct LoadSummary {
  std::vector<double> busiest_over_mean;  ///< by layer
  Index dead = 0;                         ///< the experts that no row chose
};

/// How many rows chose each expert: [layers, experts] on the device, and empty for a dense model. It is state
/// without a gradient: `global_aux_loss` balances by the step before, so checkpoints hold that step's counts.
class ExpertLoads {
 public:
  ExpertLoads(const ModelSpec& model, const Mesh& mesh);

  /// Lets each step move the bias of a layer's router by `rate`, towards even loads.
  void balance(Index layer, const Parameter& bias, float rate) { biases_.push_back({layer, &bias, rate}); }

  void bind(Arena& state);

  std::vector<Index> shape() const { return {layers_, experts_}; }
  Index size() const { return layers_ * experts_; }

  std::int32_t* current(Index layer) const { return current_ + layer * experts_; }
  std::int32_t* previous(Index layer = 0) const { return previous_ + layer * experts_; }

  /// Sums the step's counts over the ranks, and if the update was applied, makes them the previous ones and
  /// moves the biases.
  void end_step(const StepTotals* totals) const;
  /// After `end_step`: copies the counts of all stages to staging memory.
  void report(std::int32_t* counts) const;
  /// Of a report.
  LoadSummary summarize(const std::int32_t* counts) const;

  /// Only in a projection: by layer, the load over the mean that routing must give the first expert rank.
  std::map<Index, float> forced;

 private:
  struct Bias {
    Index layer;
    const Parameter* values;
    float rate;
  };

  const Mesh& mesh_;
  std::vector<Bias> biases_;
  Index layers_;
  Index experts_;
  std::int32_t* current_ = nullptr;
  std::int32_t* previous_ = nullptr;
};

}  // namespace sheaf
