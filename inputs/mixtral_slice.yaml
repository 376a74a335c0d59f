# Two of Mixtral-8x7B's 32 layers at full width, with a sixteenth of its vocabulary. It fits one H100.
model:
  model_type: mixtral
  vocab_size: 2048
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 2
  num_attention_heads: 32
  num_key_value_heads: 8
  num_local_experts: 8
  num_experts_per_tok: 2
data:
  synthetic: {mean: 2048, sigma: 1.1, min: 512, max: 4096}
packing: {token_budget: 8192, max_sequences: 16}
optimizer: {lr: 1.0e-5, schedule: constant}
train: {steps: 20, packs_per_step: 8}
