# Your own labelled text: CSV, TSV or JSON Lines with the columns text and label
task: labelled_text
model:
  network: encoder
  d_model: 64
  num_layers: 2
  num_heads: 4
  mlp_dim: 128
  qk: orthogonal
  recipe: tuned
  position: rope
  dropout: 0.1
data:
  path: data/labelled-text
  tokenizer: bpe
  vocab_size: 2048
  seq_len: 128
train:
  steps: 1000
  batch_size: 32
  learning_rate: 1e-3
  log_every: 50
