#pragma once

#include <optional>

#include "core/sigmoid_routing.hpp"
#include "kernels/dispatch.hpp"

namespace sheaf {

struct RouterArgs {
  PieceTable table;
  /// fp32: a logit for each expert, then the shared expert's.
  Matrix scores;
  Index experts = 0;
  Index top_k = 0;
  bool renormalize = true;
  std::optional<SigmoidRouting> sigmoid;  ///< in place of the softmax
  const float* bias = nullptr;            ///< [experts]; with it
  // Written by `route`.
  Choices choices;
  float* log_normalizer = nullptr;  ///< [rows]: of the sum of the exponentials, or of the sigmoids
  float* shared_scale = nullptr;    ///< [rows]; null without a gated shared expert
};

/// Scores and top-k (Shazeer et al., arXiv:1701.06538) for each row in use. Ties go to the lower expert.
void route(const Device& device, const RouterArgs& args);

/// Writes `loads` [groups, experts]: how many rows chose each expert in each run of `group_slots` slots.
/// Adds the microbatch's loads to `step_loads` [experts], or starts them.
void count_loads(const Device& device, const PieceTable& table, const ExpertTally& tally, Index group_slots,
                 std::int32_t* loads, std::int32_t* step_loads, bool accumulate);

/// If `*applied` is not 0, raises the bias of each expert with less than the mean load by `rate`, and lowers
/// that of each with more (Wang et al., arXiv:2408.15664).
void move_bias(const Device& device, const std::int32_t* applied, const std::int32_t* loads, Index experts,
               float rate, float* bias);

/// If expert e has the fraction f[e] of its group's load, a row adds to the step's loss
///   (balance × experts × Σ p[e] f[e] + z × log_normalizer²) / tokens in the step.
/// These are the balance loss of Switch Transformers (arXiv:2101.03961) and the z-loss of ST-MoE
/// (arXiv:2202.08906), as Megatron has them for each group, averaged with the groups' tokens as weights. A
/// group without any load counts as balanced. With sigmoids, p is each one's share of their sum.
struct RouterLoss {
  const std::int32_t* loads = nullptr;  ///< [groups, experts]
  Index group_slots = 1;                ///< consecutive slots of the table that are balanced together
  float balance = 0;
  float z = 0;
  const float* inverse_tokens = nullptr;  ///< one value on the device
  float* row_losses = nullptr;            ///< [rows]; added to
};

struct RouterGrads {
  Dispatch dispatch;                    ///< if it is absent, each choice is its own slot
  const float* prob = nullptr;          ///< [slots]
  const float* shared_scale = nullptr;  ///< [rows]
  Matrix scores;                        ///< overwritten, with zeros in any further columns
};

void route_backward(const Device& device, const RouterArgs& args, const RouterLoss& loss,
                    const RouterGrads& grads);

}  // namespace sheaf
