# Four of gpt-oss-20b's 24 layers at full width, with a sixteenth of its vocabulary. It is sized for one H100.
model:
  model_type: gpt_oss
  vocab_size: 12568
  num_hidden_layers: 4
  num_local_experts: 32
data:
  synthetic: {mean: 2048, sigma: 1.1, min: 512, max: 4096}
packing: {token_budget: 8192, max_sequences: 16}
optimizer: {lr: 1.0e-5, schedule: constant}
train: {steps: 20, packs_per_step: 8}
