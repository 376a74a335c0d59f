# The quickstart model at about ten times the parameters, for cpu_peer.py.
model:
  model_type: qwen3_5_moe_text
  vocab_size: 264
  hidden_size: 384
  num_hidden_layers: 4
  layer_types: [linear_attention, linear_attention, linear_attention, full_attention]
  num_attention_heads: 6
  num_key_value_heads: 2
  head_dim: 64
  linear_num_key_heads: 3
  linear_num_value_heads: 6
  linear_key_head_dim: 64
  linear_value_head_dim: 64
  num_experts: 8
  num_experts_per_tok: 2
  moe_intermediate_size: 256
  shared_expert_intermediate_size: 384
data:
  synthetic: {mean: 400, sigma: 0.7, min: 100, max: 512}
packing: {token_budget: 512}
optimizer: {lr: 1.0e-4, schedule: constant}
train: {steps: 20, packs_per_step: 4}
