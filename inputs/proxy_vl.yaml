# proxy.yaml with a two-layer vision encoder and the mock images of Megatron's MDP recipes.
model:
  model_type: qwen3_5_moe_text
  vocab_size: 248320
  hidden_size: 2048
  num_hidden_layers: 4
  layer_types: [full_attention, full_attention, full_attention, full_attention]
  num_attention_heads: 16
  num_key_value_heads: 2
  head_dim: 256
  num_experts: 8
  num_experts_per_tok: 2
  moe_intermediate_size: 512
  shared_expert_intermediate_size: 512
  vision_config: {depth: 2, hidden_size: 1152, intermediate_size: 4304, num_heads: 16}
data:
  synthetic: {mean: 2048, sigma: 1.1, min: 512, max: 4096, images: true}
packing: {token_budget: 8192, max_sequences: 16}
optimizer: {lr: 1.0e-5, schedule: constant}
train: {steps: 20, packs_per_step: 2}
