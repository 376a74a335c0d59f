# A hybrid that no kernel was tuned for: three value heads to a key head, and a few wide experts.
model:
  model_type: qwen3_5_moe_text
  vocab_size: 50257
  hidden_size: 2560
  num_hidden_layers: 4
  layer_types: [linear_attention, full_attention, linear_attention, full_attention]
  num_attention_heads: 12
  num_key_value_heads: 3
  head_dim: 192
  linear_num_key_heads: 10
  linear_num_value_heads: 30
  linear_key_head_dim: 64
  linear_value_head_dim: 64
  num_experts: 20
  num_experts_per_tok: 3
  moe_intermediate_size: 1408
  shared_expert_intermediate_size: 704
data:
  synthetic: {mean: 5000, sigma: 1.5, min: 64, max: 20000}
packing: {token_budget: 20000}
optimizer: {lr: 1.0e-5, schedule: constant}
train: {steps: 20, packs_per_step: 2}
