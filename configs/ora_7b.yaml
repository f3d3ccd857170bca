# 6.6B weights on 147B tokens, for 64 to 256 v5p chips; point data.path at a corpus
model:
  d_model: 4096
  num_layers: 32
  num_heads: 32
  qk: shift
  recipe: late_induction
  position: rope
  scan_layers: true
  remat: true
data:
  path: data/corpus
  tokenizer: bpe
  vocab_size: 50304
  seq_len: 4096
train:
  steps: 35000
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
  fsdp: 32  # Leaves each chip 128 of a matrix's columns: a whole tile.
