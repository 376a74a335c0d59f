# Two of DeepSeek-V3's 61 layers at full width, one dense and one with 32 of its 256 experts, and a sixteenth
# of its vocabulary. It fits one H100.
model:
  model_type: deepseek_v3
  vocab_size: 8192
  hidden_size: 7168
  intermediate_size: 18432
  num_hidden_layers: 2
  first_k_dense_replace: 1
  num_attention_heads: 128
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_nope_head_dim: 128
  qk_rope_head_dim: 64
  v_head_dim: 128
  n_routed_experts: 32
  num_experts_per_tok: 8
  n_group: 8
  topk_group: 4
  moe_intermediate_size: 2048
data:
  synthetic: {mean: 2048, sigma: 1.1, min: 512, max: 4096}
packing: {token_budget: 8192, max_sequences: 16}
optimizer: {lr: 1.0e-5, schedule: constant}
train: {steps: 20, packs_per_step: 8}
