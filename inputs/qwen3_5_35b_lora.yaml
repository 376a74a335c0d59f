# LoRA on the whole Qwen3.5-35B-A3B, on one H100.
#   sheaf bench inputs/qwen3_5_35b_lora.yaml --deck-only
# Fresh weights and random tokens stand in for a download. To fine-tune, make `model`
# {from: Qwen/Qwen3.5-35B-A3B} and `data` {train: FILES}.
model:
  model_type: qwen3_5_moe_text
  vocab_size: 248320
  hidden_size: 2048
  num_hidden_layers: 40
  full_attention_interval: 4
  num_attention_heads: 16
  num_key_value_heads: 2
  head_dim: 256
  rope_theta: 1.0e7
  linear_num_key_heads: 16
  linear_num_value_heads: 32
  linear_key_head_dim: 128
  linear_value_head_dim: 128
  num_experts: 256
  num_experts_per_tok: 8
  moe_intermediate_size: 512
  shared_expert_intermediate_size: 512
data:
  synthetic: {mean: 2048, sigma: 1.1, min: 512, max: 4096}
packing: {token_budget: 8192, max_sequences: 16}
lora: {rank: 16}
optimizer: {lr: 1.0e-4, schedule: constant}
train: {steps: 20, packs_per_step: 8}
