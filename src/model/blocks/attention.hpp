#pragma once

#include "core/key_index.hpp"
#include "model/block_spec.hpp"

namespace sheaf {

/// Causal grouped-query attention with RoPE (Ainslie et al., arXiv:2305.13245; Su et al., arXiv:2104.09864).
struct AttentionSpec {
  static constexpr std::array scopes{Scope::attn};

  Index query_heads = 0;
  Index kv_heads = 0;
  Index head_size = 0;
  bool output_gate = false;
  bool qk_norm = false;
  bool qkv_bias = false;
  float scale = 0;   ///< of the scores; 0 for 1 / √head_size
  Index window = 0;  ///< a query sees so many keys, its own among them; 0 for its whole document
  bool output_bias = false;
  bool sinks = false;  ///< a learnt logit for each head, which joins only the softmax's denominator
  KeyIndex index;

  void count(Flops& flops, Index hidden) const {
    flops.per_token(Part::products,
                    hidden * head_size * ((output_gate ? 3 : 2) * query_heads + 2 * kv_heads));
    // Exact for documents of one length, and otherwise a little high.
    const double reach = static_cast<double>(window + index.picks * index.block) * flops.tokens;
    const double beyond = reach > 0 && reach < flops.length_squares ? 1 - reach / flops.length_squares : 0;
    flops.add(Part::attention, query_heads * head_size, flops.length_squares * (1 - beyond * beyond));
  }

  void require(LayoutNeeds& needs) const { needs.heads.emplace("num_key_value_heads", kv_heads); }

  void record(ModelFacts& facts) const {
    facts.layer_types.back() = 'a';
    facts.add("num_attention_heads", query_heads);
    facts.add("num_key_value_heads", kv_heads);
    facts.add("head_dim", head_size);
    facts.add("attention_multiplier", scale);
    facts.add("sliding_window", window);
    facts.add("attention_bias", qkv_bias);
    facts.add("use_qk_norm", qk_norm);
    if (index.heads == 0) return;
    facts.add("indexer_n_heads", index.heads);
    facts.add("indexer_head_dim", index.head_size);
    facts.add("indexer_budget", index.picks * index.block);
    facts.add("indexer_compress_ratio", index.block);
  }

  std::unique_ptr<Block> build(const ModelContext& context, Index layer) const;
};

}  // namespace sheaf
