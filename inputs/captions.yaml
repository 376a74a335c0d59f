# A small vision-language model learns to name the color, shape and place in a picture.
# First draw the pictures: python3 scripts/draw_shapes.py
model:
  model_type: qwen3_5
  vocab_size: 264                # 256 bytes, the end token and the image token, rounded up
  image_token_id: 257
  hidden_size: 64
  intermediate_size: 192
  num_hidden_layers: 2
  layer_types: [full_attention, full_attention]
  num_attention_heads: 2
  num_key_value_heads: 1
  head_dim: 32
  partial_rotary_factor: 0.75
  initializer_range: 0.08        # the default suits much wider models
  vision_config:
    depth: 2
    hidden_size: 64
    intermediate_size: 128
    num_heads: 2
    patch_size: 8
    temporal_patch_size: 1
    num_position_embeddings: 64
    initializer_range: 0.08
data:
  train: corpus/shapes/train.jsonl
  eval: corpus/shapes/eval.jsonl
packing: {token_budget: 512}
optimizer: {lr: 1.0e-3, warmup_steps: 50}
train: {steps: 1500, packs_per_step: 2, eval_every: 500}
