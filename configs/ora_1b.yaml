# 1.1B weights on 25B tokens, for 64 to 256 v5e chips; point data.path at a corpus
model:
  d_model: 2048
  num_layers: 20
  num_heads: 16
  qk: shift
  recipe: late_induction
  position: rope
  scan_layers: true
  remat: true
data:
  path: data/corpus
  tokenizer: bpe
  vocab_size: 50304
  seq_len: 2048
train:
  steps: 12000
  batch_size: 1024
  learning_rate: 3e-4
  log_every: 20
optimizer:
  kind: muon
  warmup: 0.04
  decay: linear
  cooldown: 0.2
  final_rate: 0
eval:
  every: 500
  max_batches: 8
checkpoint:
  every: 500
mesh:
  data: -1
  fsdp: 16  # Leaves each chip 128 of a matrix's columns: a whole tile.
