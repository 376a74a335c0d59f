# Four layers of Qwen3-30B-A3B with a tenth of its vocabulary: no DeltaNet, no shared expert.
model:
  model_type: qwen3_moe
  vocab_size: 15193
  hidden_size: 2048
  num_hidden_layers: 4
  num_attention_heads: 32
  num_key_value_heads: 4
  head_dim: 128
  num_experts: 128
  num_experts_per_tok: 8
  moe_intermediate_size: 768
  norm_topk_prob: true
data:
  synthetic: {mean: 1200, sigma: 0.8, min: 32, max: 6144}
packing: {token_budget: 6144}
optimizer: {lr: 1.0e-5, schedule: constant}
train: {steps: 20, packs_per_step: 6}
