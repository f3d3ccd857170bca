# Tiny Shakespeare by character, on the budget of nanoGPT's CPU recipe; point data.path at input.txt
include: wikitext2_small
data:
  path: data/tinyshakespeare/input.txt
  tokenizer: bytes
  vocab_size:
  seq_len: 64
  valid_fraction: 0.1
train:
  steps: 2000
  batch_size: 12
  learning_rate: 2e-3
eval:
  every: 500
  sample_tokens: 200
