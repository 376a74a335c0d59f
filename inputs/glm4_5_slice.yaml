# Three of GLM-4.5-Air's 46 layers at full width, with 48 of its 128 experts and a sixteenth of its
# vocabulary. It fits one H100.
model:
  model_type: glm4_moe
  vocab_size: 9472
  hidden_size: 4096
  intermediate_size: 10944
  num_hidden_layers: 3
  first_k_dense_replace: 1
  num_attention_heads: 96
  num_key_value_heads: 8
  head_dim: 128
  attention_bias: true
  rope_theta: 1.0e6
  n_routed_experts: 48
  num_experts_per_tok: 8
  moe_intermediate_size: 1408
data:
  synthetic: {mean: 2048, sigma: 1.1, min: 512, max: 4096}
packing: {token_budget: 8192, max_sequences: 16}
optimizer: {lr: 1.0e-5, schedule: constant}
train: {steps: 20, packs_per_step: 8}
