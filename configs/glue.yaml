# Any of the nine GLUE tasks, chosen by glue.name, with rows long enough for pairs
include: sst2
model:
  dropout: 0.1
data:
  seq_len: 128
train:
  steps: 1000
  learning_rate: 1e-3
eval:
  every: 250
