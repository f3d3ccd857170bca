# Sentiment on GLUE's SST-2, from scratch, with a small encoder for a CPU
task: glue
glue:
  name: sst2
model:
  network: encoder
  d_model: 64
  num_layers: 2
  num_heads: 4
  mlp_dim: 128
  qk: orthogonal
  recipe: tuned
  position: rope
data:
  path: data/glue
  tokenizer: bpe
  vocab_size: 8000
  seq_len: 48
train:
  steps: 2000
  batch_size: 32
  learning_rate: 2e-3
  log_every: 50
optimizer:
  decay: linear
eval:
  every: 500
checkpoint:
  every: 500
