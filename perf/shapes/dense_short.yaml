# Half the layers of SmolLM2-360M on very short documents: small heads, and widths that are no power of two.
model:
  model_type: llama
  vocab_size: 49152
  hidden_size: 960
  intermediate_size: 2560
  num_hidden_layers: 16
  num_attention_heads: 15
  num_key_value_heads: 5
  tie_word_embeddings: true
data:
  synthetic: {mean: 150, sigma: 1.0, min: 4, max: 2000}
packing: {token_budget: 2000}
optimizer: {lr: 1.0e-5, schedule: constant}
train: {steps: 20, packs_per_step: 12}
