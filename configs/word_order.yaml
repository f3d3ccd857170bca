# Probe: tell "the cat chases the mouse" from "the mouse chases the cat"
include: induction
task: word_order
model:
  network: encoder
  recipe: plain  # An induction head would tell the order without any encoding.
data:
  tokenizer: words
  vocab_size: 32
  seq_len: 12
train:
  steps: 500
