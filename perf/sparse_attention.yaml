# One layer with Qwen4's attention and index, and next to nothing else, on one document a step.
model:
  model_type: qwen4_text
  vocab_size: 256
  hidden_size: 16
  intermediate_size: 16
  hc_lowrank: 8
  num_hidden_layers: 1
  layer_types: indexed_attention
  partial_rotary_factor: 0.25
  indexer_n_heads: 4
data:
  synthetic: {mean: 8192, sigma: 0, max: 8192}
packing: {token_budget: 8192}
train: {steps: 3}
output: {checkpoint_every: 0}
