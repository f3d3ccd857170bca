# The reference language model for a CPU; point data.path at the WikiText-2 folder
model:
  d_model: 128
  num_layers: 4
  num_heads: 4
  qk: orthogonal
  recipe: tuned
  position: rope
data:
  path: data/wikitext-2
  tokenizer: bpe
  vocab_size: 2048
  seq_len: 128
train:
  steps: 1000
  batch_size: 16
  learning_rate: 3e-3
