# A CPU language model on 9 million tokens of novels, with the best frozen recipe and Muon; point data.path at them
include: wikitext2_small
model:
  qk: shift
  recipe: late_induction
data:
  path: data/novels
train:
  steps: 4500
optimizer:
  kind: muon
  warmup_steps: 100
  decay: linear
  cooldown: 0.5
  final_rate: 0
