# quickstart's baseline: the same start, with Q and K trained
include: quickstart
model:
  qk: learned
