# Python's documentation byte by byte, in a model that a CPU can train in emulated MXFP8. Every linear layer
# but the routers has sizes that the format takes. Run scripts/python-docs-corpus first.
backend: portable
model:
  model_type: qwen3_5_moe_text
  vocab_size: 264
  hidden_size: 128
  num_hidden_layers: 4
  full_attention_interval: 4
  num_attention_heads: 2
  num_key_value_heads: 1
  head_dim: 64
  linear_num_key_heads: 2
  linear_num_value_heads: 8
  linear_key_head_dim: 32
  linear_value_head_dim: 16
  num_experts: 4
  num_experts_per_tok: 2
  moe_intermediate_size: 128
  shared_expert_intermediate_size: 128
  router_aux_loss_coef: 0.01
data:
  train: ../inputs/corpus/train.jsonl
  eval: ../inputs/corpus/eval.jsonl
packing: {token_budget: 256}
optimizer: {lr: 4.0e-3, warmup_steps: 50}
train: {steps: 1500, packs_per_step: 8}
output: {checkpoint_every: 0, keep_best: false}
