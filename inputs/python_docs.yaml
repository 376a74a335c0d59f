# A hybrid MoE learns Python's documentation, in GPT-2's tokens, on one GPU.
# Run scripts/python-docs-corpus first: it fills corpus/.
model:
  model_type: qwen3_5_moe_text
  vocab_size: 50304              # GPT-2's 50,257 tokens, rounded up to a multiple of 128
  tie_word_embeddings: true
  hidden_size: 512
  num_hidden_layers: 8
  full_attention_interval: 4
  num_attention_heads: 4
  num_key_value_heads: 2
  head_dim: 128
  linear_num_key_heads: 2
  linear_num_value_heads: 4
  linear_key_head_dim: 128
  linear_value_head_dim: 128
  num_experts: 16
  num_experts_per_tok: 2
  moe_intermediate_size: 256
  shared_expert_intermediate_size: 256
  router_aux_loss_coef: 0.01
data:
  train: corpus/train.jsonl
  eval: corpus/eval.jsonl
  tokenizer: corpus/tokenizer.json
packing: {token_budget: 1024}
optimizer: {lr: 2.0e-3, warmup_steps: 60}
train: {steps: 600, packs_per_step: 16, eval_every: 100}   # about three epochs
