# Probe: fit a smooth function of four numbers, each of which is a token
include: induction
task: function_approximation
model:
  network: speech
  patch_size: 1
  position: learned
data:
  seq_len: 4
