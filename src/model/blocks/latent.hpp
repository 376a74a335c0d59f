#pragma once

#include "model/block_spec.hpp"

namespace sheaf {

/// Multi-head latent attention (DeepSeek-V2, arXiv:2405.04434, section 2.1). Keys and values, and optionally
/// queries, pass through a narrow normed layer. Only the end of a query or a key rotates, and all heads share
/// that end of the key.
struct LatentSpec {
  static constexpr std::array scopes{Scope::attn};

  Index heads = 0;
  Index query_rank = 0;  ///< 0 for queries straight from the stream
  Index kv_rank = 0;
  Index plain_size = 0;  ///< of the part of a query or a key that does not rotate
  Index rotary_size = 0;
  Index value_size = 0;
  bool interleaved = true;  ///< RoPE pairs neighbours

  Index key_size() const { return plain_size + rotary_size; }

  void count(Flops& flops, Index hidden) const {
    const Index down = hidden * (query_rank + kv_rank + rotary_size);
    const Index up =
        (query_rank > 0 ? query_rank : hidden) * key_size() + kv_rank * (plain_size + value_size);
    flops.per_token(Part::products, down + heads * (up + value_size * hidden));
    flops.add(Part::attention, heads * (key_size() + value_size), flops.length_squares / 2);
  }

  void require(LayoutNeeds& needs) const { needs.heads.emplace("num_attention_heads", heads); }

  void record(ModelFacts& facts) const {
    facts.layer_types.back() = 'l';
    facts.add("num_attention_heads", heads);
    facts.add("num_key_value_heads", heads);
    facts.add("q_lora_rank", query_rank);
    facts.add("kv_lora_rank", kv_rank);
    facts.add("qk_nope_head_dim", plain_size);
    facts.add("qk_rope_head_dim", rotary_size);
    facts.add("v_head_dim", value_size);
    facts.add("rope_interleave", interleaved);
  }

  std::unique_ptr<Block> build(const ModelContext& context, Index layer) const;
};

}  // namespace sheaf
