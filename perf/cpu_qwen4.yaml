# Qwen4 at a quarter of its width, for cpu_peer.py.
model:
  model_type: qwen4_moe_text
  vocab_size: 8192
  eos_token_id: 0
  hidden_size: 512
  num_hidden_layers: 4
  num_attention_heads: 4
  num_key_value_heads: 1
  partial_rotary_factor: 0.25
  linear_num_key_heads: 4
  linear_num_value_heads: 8
  output_gate_type: sigmoid
  num_experts: 32
  num_experts_per_tok: 8
  moe_intermediate_size: 128
  shared_expert_intermediate_size: 128
  hc_lowrank: 80
  ple_layer_ids: [2]
  ngram_vocab_size_base: 20000
data:
  synthetic: {mean: 1024, sigma: 1, max: 2048}
packing: {token_budget: 2048}
train: {steps: 20, packs_per_step: 2}
