# Four layers of Qwen4 with transformers' default widths, 8 of 256 experts, an eighth of the vocabulary and a
# tenth of the n-gram table. It is sized for one H100.
model:
  model_type: qwen4_moe_text
  vocab_size: 31040
  eos_token_id: 0
  num_hidden_layers: 4
  partial_rotary_factor: 0.25
  output_gate_type: sigmoid
  num_experts: 256
  num_experts_per_tok: 8
  ple_layer_ids: [2]
  ple_embed_dim: 1024
  ngram_vocab_size_base: 2000000
data:
  synthetic: {mean: 2048, sigma: 1.1, min: 512, max: 4096}
packing: {token_budget: 8192, max_sequences: 16}
optimizer: {lr: 1.0e-5, schedule: constant}
train: {steps: 20, packs_per_step: 8, freeze: ['*.ngram_embedding.*']}
