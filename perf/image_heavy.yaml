# Most of the work is the encoder's. Without MDP the first of the two pipeline stages does all of that:
#   OMP_NUM_THREADS=1 mpirun -n 2 sheaf train perf/image_heavy.yaml [mdp=false]
model:
  model_type: qwen3_5
  vocab_size: 1024
  image_token_id: 1023
  hidden_size: 256
  intermediate_size: 512
  num_hidden_layers: 2
  layer_types: [full_attention, full_attention]
  num_attention_heads: 4
  num_key_value_heads: 2
  head_dim: 64
  vision_config: {depth: 4, hidden_size: 256, intermediate_size: 1024, num_heads: 4}
data:
  synthetic: {mean: 512, sigma: 0.5, min: 256, max: 1024, images: true}
packing: {token_budget: 1024}
parallel: {pipeline: 2}
train: {steps: 10, packs_per_step: 4}
