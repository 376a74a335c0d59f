# SmolLM2-360M's sizes with fresh weights, on documents of about 700 tokens.
model:
  model_type: llama
  vocab_size: 49152
  hidden_size: 960
  intermediate_size: 2560
  num_hidden_layers: 32
  num_attention_heads: 15
  num_key_value_heads: 5
  head_dim: 64
  tie_word_embeddings: true
data:
  synthetic: {mean: 700, sigma: 1.0, min: 16, max: 4096}
packing: {token_budget: 8192}
optimizer: {lr: 1.0e-5, schedule: constant}
train: {steps: 20, packs_per_step: 8}
