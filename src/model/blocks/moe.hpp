#pragma once

#include <algorithm>
#include <cctype>
#include <optional>

#include "core/clamped_swiglu.hpp"
#include "core/sigmoid_routing.hpp"
#include "model/block_spec.hpp"

namespace sheaf {

inline constexpr const char* router_name = "mlp.gate.weight";  ///< after its layer's prefix

/// What the balance loss evens out: each pack, each document, or the whole step.
enum class BalanceLoss : std::uint8_t { aux_loss, seq_aux_loss, global_aux_loss };

/// Dropless top-k experts behind a router, and optionally a shared expert. The balance loss is
/// that of Fedus et al., arXiv:2101.03961, and the z-loss that of Zoph et al., arXiv:2202.08906.
struct MoeSpec {
  static constexpr std::array scopes{Scope::moe_router, Scope::moe_preprocess};

  Index experts = 0;
  Index top_k = 0;
  Index width = 0;
  Index shared_width = 0;   ///< 0 for no shared expert
  bool shared_gate = true;  ///< whether the router scales it
  bool renormalize = true;
  std::optional<SigmoidRouting> sigmoid;  ///< in place of the softmax
  float bias_rate = 0;                    ///< with it: how far a step moves each expert's bias
  BalanceLoss balance = BalanceLoss::aux_loss;
  float balance_coefficient = 0;
  std::string coefficient_origin;  ///< for the log: the deck, config.json or the default
  float z_coefficient = 0;
  bool biases = false;  ///< in the router and the routed experts
  ClampedSwiglu clamped;

  bool has_shared_gate() const { return shared_width > 0 && shared_gate; }

  /// A frozen router could only be balanced by bending its inputs, so that takes the deck's own word.
  float balance_of(bool router_trains) const {
    return router_trains || coefficient_origin == "the deck" ? balance_coefficient : 0;
  }

  void count(Flops& flops, Index hidden) const {
    flops.per_token(Part::products, hidden * (experts + 3 * shared_width));
    flops.per_token(Part::experts, 3 * hidden * top_k * width);
  }

  void require(LayoutNeeds& needs) const {
    needs.experts = std::gcd(needs.experts, experts);
    needs.top_k = std::max(needs.top_k, top_k);
    needs.widths.insert({width, shared_width > 0 ? shared_width : width});
  }

  void record(ModelFacts& facts) const {
    facts.layer_types.back() = static_cast<char>(std::toupper(facts.layer_types.back()));
    facts.add("num_experts", experts);
    facts.add("num_experts_per_tok", top_k);
    facts.add("moe_intermediate_size", width);
    facts.add("shared_expert_intermediate_size", shared_width);
    facts.add("norm_topk_prob", renormalize);
    if (clamped.limit > 0) {
      facts.add("swiglu_alpha", clamped.alpha);
      facts.add("swiglu_limit", clamped.limit);
    }
    if (!sigmoid) return;
    facts.add("n_group", sigmoid->groups);
    facts.add("topk_group", sigmoid->kept_groups);
    facts.add("routed_scaling_factor", sigmoid->scale);
  }

  std::unique_ptr<Block> build(const ModelContext& context, Index layer) const;
};

}  // namespace sheaf
