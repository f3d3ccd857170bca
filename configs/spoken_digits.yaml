# The Free Spoken Digit Dataset with a small speech encoder on log-mel frames
task: speech
model:
  network: speech
  d_model: 64
  num_layers: 2
  num_heads: 4
  mlp_dim: 128
  patch_size: 4
  qk: orthogonal
  recipe: tuned
  position: rope
  dropout: 0.1
data:
  path: data/fsdd
  seq_len: 96
  valid_fraction: 0.1
examples:
  label_from: name
  test_files: "*_[0-4].wav"  # Takes 0 to 4 are the official test set.
audio:
  sample_rate: 8000
  mels: 24
train:
  steps: 1000
  batch_size: 32
  learning_rate: 3e-3
  log_every: 50
eval:
  every: 250
checkpoint:
  every: 500
