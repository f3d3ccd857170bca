# English to German on WMT14 at the size of Transformer-base, for accelerators
task: translation
model:
  network: encoder_decoder
  d_model: 512
  num_layers: 6
  num_heads: 8
  mlp_dim: 2048
  qk: orthogonal
  recipe: tuned
  position: rope
  dropout: 0.1
data:
  path: data/wmt14
  tokenizer: bpe
  vocab_size: 32768
  seq_len: 256
translation:
  source: en
  target: de
  label_smoothing: 0.1
train:
  steps: 100000
  batch_size: 128
  learning_rate: 7e-4
  log_every: 100
optimizer:
  warmup: 0.04
  beta2: 0.98
eval:
  every: 5000
  max_batches: 4
checkpoint:
  every: 5000
