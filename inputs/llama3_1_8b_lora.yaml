# LoRA on the whole Llama-3.1-8B, on one H100.
# Fresh weights and random tokens stand in for a download. To fine-tune, make `model`
# {from: meta-llama/Llama-3.1-8B} and `data` {train: FILES}.
model:
  model_type: llama
  vocab_size: 128256
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  rope_theta: 5.0e5
data:
  synthetic: {mean: 2048, sigma: 1.1, min: 512, max: 4096}
packing: {token_budget: 8192, max_sequences: 16}
lora: {rank: 16}
optimizer: {lr: 1.0e-4, schedule: constant}
train: {steps: 20, packs_per_step: 8}
