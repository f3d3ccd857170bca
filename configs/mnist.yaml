# Handwritten digits with a small Vision Transformer; point data.path at MNIST's IDX files
task: images
model:
  network: vision
  d_model: 64
  num_layers: 2
  num_heads: 4
  mlp_dim: 128
  patch_size: 7
  qk: orthogonal
  recipe: tuned
  position: learned
data:
  path: data/mnist
examples:
  test_fraction: 0.2  # Used only if the folder has no test set beside its training set.
images:
  size: 28
  channels: 1
  shift: 2
train:
  steps: 4000
  batch_size: 64
  learning_rate: 3e-3
  log_every: 100
eval:
  every: 1000
checkpoint:
  every: 1000
