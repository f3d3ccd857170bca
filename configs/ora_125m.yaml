# 124M weights on 2.6B tokens, for 4 to 256 TPU chips; point data.path at a corpus
model:
  d_model: 768
  num_layers: 12
  num_heads: 12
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
  steps: 5000
  batch_size: 256
  learning_rate: 6e-4
  log_every: 20
optimizer:
  kind: muon
  warmup: 0.05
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
