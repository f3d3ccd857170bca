# Probe: continue a sequence that repeats with an unknown period
task: induction
model:
  d_model: 64
  num_layers: 2
  num_heads: 4
  mlp_dim: 128
  qk: orthogonal
  recipe: tuned
  position: rope
data:
  seq_len: 32
train:
  steps: 1000
  batch_size: 32
  learning_rate: 3e-3
  log_every: 50
eval:
  every: 250
  max_batches: 8
checkpoint:
  every: 500
