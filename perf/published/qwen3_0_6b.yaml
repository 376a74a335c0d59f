# Qwen3-0.6B's sizes with fresh weights, on documents of about 700 tokens.
model:
  model_type: qwen3
  vocab_size: 151936
  hidden_size: 1024
  intermediate_size: 3072
  num_hidden_layers: 28
  num_attention_heads: 16
  num_key_value_heads: 8
  head_dim: 128
  tie_word_embeddings: true
data:
  synthetic: {mean: 700, sigma: 1.0, min: 16, max: 4096}
packing: {token_budget: 8192}
optimizer: {lr: 1.0e-5, schedule: constant}
train: {steps: 20, packs_per_step: 8}
