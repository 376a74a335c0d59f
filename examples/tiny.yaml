# A tiny MoE learns the examples' own text, byte by byte.
model:
  model_type: qwen3_moe
  vocab_size: 264
  hidden_size: 64
  num_hidden_layers: 2
  num_attention_heads: 2
  num_key_value_heads: 1
  head_dim: 32
  num_experts: 4
  num_experts_per_tok: 2
  moe_intermediate_size: 64
data: {train: sharded_attention.cpp, eval: train_with_callback.cpp}
packing: {token_budget: 128}
optimizer: {lr: 5.0e-3, warmup_steps: 5}
train: {steps: 500, packs_per_step: 4}
