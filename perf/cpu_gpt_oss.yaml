# GPT-OSS at about a quarter of its width, for cpu_peer.py.
model:
  model_type: gpt_oss
  vocab_size: 8192
  hidden_size: 768
  intermediate_size: 768
  num_hidden_layers: 4
  num_attention_heads: 16
  num_key_value_heads: 2
  num_local_experts: 16
data:
  synthetic: {mean: 1024, sigma: 1, max: 2048}
packing: {token_budget: 2048}
train: {steps: 20, packs_per_step: 2}
