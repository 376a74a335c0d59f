# The sizes of Qwen3.5-0.8B's decoder with fresh weights, on documents of about 700 tokens.
model:
  model_type: qwen3_5_text
  vocab_size: 248320
  hidden_size: 1024
  intermediate_size: 3584
  num_hidden_layers: 24
  num_attention_heads: 8
  num_key_value_heads: 2
  head_dim: 256
  linear_num_key_heads: 16
  linear_num_value_heads: 16
  linear_key_head_dim: 128
  linear_value_head_dim: 128
  tie_word_embeddings: true
data:
  synthetic: {mean: 700, sigma: 1.0, min: 16, max: 4096}
packing: {token_budget: 8192}
optimizer: {lr: 1.0e-5, schedule: constant}
train: {steps: 20, packs_per_step: 8}
