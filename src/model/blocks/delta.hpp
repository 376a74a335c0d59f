#pragma once

#include "model/block_spec.hpp"

namespace sheaf {

/// Gated DeltaNet (Yang et al., arXiv:2412.06464).
struct DeltaSpec {
  static constexpr std::array scopes{Scope::attn};

  Index key_heads = 0;
  Index value_heads = 0;
  Index key_size = 0;
  Index value_size = 0;
  Index conv_width = 0;
  bool sigmoid_gate = false;  ///< on the output, in place of SiLU

  void count(Flops& flops, Index hidden) const {
    // q and k; v, z and the output; b and a.
    flops.per_token(Part::products, hidden * (2 * key_heads * key_size + value_heads * (3 * value_size + 2)));
    flops.per_token(Part::delta, 4 * value_heads * value_size * key_size);
  }

  void require(LayoutNeeds& needs) const { needs.heads.emplace("linear_num_key_heads", key_heads); }

  void record(ModelFacts& facts) const {
    facts.layer_types.back() = 'd';
    facts.add("linear_num_key_heads", key_heads);
    facts.add("linear_num_value_heads", value_heads);
    facts.add("linear_key_head_dim", key_size);
    facts.add("linear_value_head_dim", value_size);
    facts.add("linear_conv_kernel_dim", conv_width);
    facts.add("output_gate_type", sigmoid_gate ? "sigmoid" : "silu");
  }

  std::unique_ptr<Block> build(const ModelContext& context, Index layer) const;
};

}  // namespace sheaf
