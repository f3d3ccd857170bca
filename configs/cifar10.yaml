# CIFAR-10 with a Vision Transformer, for an accelerator: a folder for each class, or tfds:cifar10
task: images
model:
  network: vision
  d_model: 192
  num_layers: 6
  num_heads: 3
  patch_size: 4
  qk: orthogonal
  recipe: tuned
  position: learned
  dropout: 0.1
data:
  path: data/cifar10
images:
  size: 32
  channels: 3
  shift: 4
  flip: true
train:
  steps: 40000
  batch_size: 128
  learning_rate: 1e-3
  log_every: 100
eval:
  every: 2000
checkpoint:
  every: 2000
