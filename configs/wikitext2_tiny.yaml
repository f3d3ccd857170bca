# The plain formula on WikiText-2 at a size that trains in half a minute, for the arms of studies
model:
  d_model: 64
  num_layers: 2
  num_heads: 4
  qk: orthogonal
  position: rope
data:
  path: data/wikitext-2
  tokenizer: bpe
  vocab_size: 2048
  seq_len: 64
train:
  steps: 600
  batch_size: 16
  learning_rate: 1e-2
eval:
  every: 0
checkpoint:
  every: 600
