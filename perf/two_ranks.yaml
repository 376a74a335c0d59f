# For timing two single-threaded CPU ranks against one:
#   OMP_NUM_THREADS=1 mpirun -n 2 sheaf bench perf/two_ranks.yaml --deck-only [parallel.context=2]
model:
  model_type: qwen3_5_moe_text
  vocab_size: 2048
  hidden_size: 256
  num_hidden_layers: 4
  layer_types: [linear_attention, linear_attention, linear_attention, full_attention]
  num_attention_heads: 4
  num_key_value_heads: 2
  head_dim: 64
  linear_num_key_heads: 2
  linear_num_value_heads: 4
  linear_key_head_dim: 64
  linear_value_head_dim: 64
  num_experts: 8
  num_experts_per_tok: 2
  moe_intermediate_size: 128
  shared_expert_intermediate_size: 256
data:
  synthetic: {mean: 500, sigma: 0.8, min: 16, max: 2048}
packing: {token_budget: 2048}
optimizer: {lr: 1.0e-4, schedule: constant}
train: {steps: 20, packs_per_step: 2}
