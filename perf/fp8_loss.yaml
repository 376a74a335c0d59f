# inputs/python_docs.yaml, widened until the linear layers, the experts and the head all run in fp8.
# Run scripts/python-docs-corpus first.
model:
  model_type: qwen3_5_moe_text
  vocab_size: 50304              # GPT-2's 50,257 tokens, rounded up to a multiple of 128
  tie_word_embeddings: true
  hidden_size: 1024
  num_hidden_layers: 4
  full_attention_interval: 4
  num_attention_heads: 16
  num_key_value_heads: 2
  head_dim: 128
  linear_num_key_heads: 8
  linear_num_value_heads: 16
  linear_key_head_dim: 128
  linear_value_head_dim: 128
  num_experts: 8
  num_experts_per_tok: 4
  moe_intermediate_size: 512
  shared_expert_intermediate_size: 1024
  router_aux_loss_coef: 0.01
data:
  train: ../inputs/corpus/train.jsonl
  eval: ../inputs/corpus/eval.jsonl
  tokenizer: ../inputs/corpus/tokenizer.json
packing: {token_budget: 1024}
optimizer: {lr: 1.0e-3, warmup_steps: 60}
train: {steps: 500, packs_per_step: 16, eval_every: 100}
