# Qwen3.5-35B-A3B on 72 GB300s: 18 nodes of four. It has not run at this size.
#   sheaf plan inputs/qwen3_5_35b_gb300.yaml --gpu gb300 --ranks 72 --node-size 72 --in-node 650
# As it stands, it has fresh weights and random tokens, so it tries a cluster out and needs no files.
# To fine-tune, make `model` {from: FOLDER} and `data` {train: FILES}.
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
  synthetic: {mean: 4096, sigma: 0, min: 4096, max: 4096}
packing: {token_budget: 4096, max_sequences: 16}
parallel: {expert: 8}   # the most that divides both the 256 experts and the 72 ranks
optimizer: {lr: 1.0e-5, warmup_steps: 50}
train: {steps: 1000, packs_per_step: 1152}
output: {checkpoint_every: 100}
