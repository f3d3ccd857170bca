# A small byte-level model on Python's own documentation: two minutes on a laptop, no download
model:
  d_model: 128
  num_layers: 2
  num_heads: 4
  qk: orthogonal
  recipe: tuned
  position: rope
data:
  path: builtin:pydoc
  tokenizer: bytes
  seq_len: 128
train:
  steps: 1000
  batch_size: 16
  learning_rate: 5e-3
  log_every: 20
eval:
  sample_tokens: 120
