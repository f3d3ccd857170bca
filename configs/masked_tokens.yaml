# Pretrains an encoder to restore hidden tokens; point data.path at WikiText-2 or any text
task: masked_tokens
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
  path: data/wikitext-2
  tokenizer: bpe
  vocab_size: 8000
  seq_len: 128
train:
  steps: 2000
  batch_size: 16
  learning_rate: 3e-3
  log_every: 50
eval:
  every: 500
  max_batches: 14
