# English to German on Multi30k, with a small encoder-decoder for a CPU
task: translation
model:
  network: encoder_decoder
  d_model: 128
  num_layers: 2
  num_heads: 4
  mlp_dim: 256
  qk: orthogonal
  recipe: tuned
  position: rope
data:
  path: data/multi30k
  tokenizer: bpe
  vocab_size: 3000
  seq_len: 64
translation:
  source: en
  target: de
train:
  steps: 4000
  batch_size: 16
  learning_rate: 4e-3
  log_every: 50
optimizer:
  decay: linear
  final_rate: 0.02
eval:
  every: 1000
  max_batches: 8
checkpoint:
  every: 500
